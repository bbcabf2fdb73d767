// Hopper's warpgroup MMA.
#pragma once

#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"

namespace thrud::cuda::ptx {

// A shared-memory operand made of 8 x 8 matrices, each 128 contiguous bytes. The strides are the
// bytes between neighbours along K, and along M or N.
THRUD_DEVICE uint64_t matrix_descriptor(SharedAddress start, int k_stride, int mn_stride) {
  const uint32_t low = (start >> 4) + (static_cast<uint32_t>(k_stride) << 12);
  return uint64_t{low} | static_cast<uint64_t>(mn_stride >> 4) << 32;
}

// Ordinary stores must pass this before wgmma may read them.
THRUD_DEVICE void publish_to_wgmma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

THRUD_DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
THRUD_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
THRUD_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving other uses of an accumulator across this point.
template <int kSize>
THRUD_DEVICE void pin(float (&d)[kSize]) {
#pragma unroll
  for (float& x : d) asm volatile("" : "+f"(x)::"memory");
}

// Inline assembly cannot loop over operands, so each width lists its own.
// clang-format off
#define THRUD_D8(i) "+f"(d[(i)]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3]), \
                    "+f"(d[(i) + 4]), "+f"(d[(i) + 5]), "+f"(d[(i) + 6]), "+f"(d[(i) + 7])
#define THRUD_D32(i) THRUD_D8(i), THRUD_D8((i) + 8), THRUD_D8((i) + 16), THRUD_D8((i) + 24)
#define THRUD_R8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define THRUD_R16 THRUD_R8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define THRUD_R24 THRUD_R16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define THRUD_R32 THRUD_R24 ", %24, %25, %26, %27, %28, %29, %30, %31"

#define THRUD_WGMMA_AS(type, n, accumulators, inputs, ...)                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                \
               " {" accumulators "}, " inputs ";"                                             \
               : __VA_ARGS__                                                                  \
               : "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "l"(b),                  \
                 "n"(kAdd ? 1 : 0), "n"(kTransposed ? 1 : 0))

// d (64 x n) = a (64 x 16, registers) b (16 x n, shared memory), plus d if kAdd. Each row of b's
// 8 x 8 matrices runs along K, or along N if kTransposed.
#define THRUD_WGMMA(n, ...)                                                                   \
  template <Dtype kType, bool kAdd = true, bool kTransposed = false>                          \
  THRUD_DEVICE void wgmma(float (&d)[(n) / 2], const Fragment& a, uint64_t b) {               \
    if constexpr (kType == Dtype::kBf16) {                                                    \
      THRUD_WGMMA_AS("bf16", n, __VA_ARGS__);                                                 \
    } else {                                                                                  \
      THRUD_WGMMA_AS("f16", n, __VA_ARGS__);                                                  \
    }                                                                                         \
  }

THRUD_WGMMA(16, THRUD_R8, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14",
            THRUD_D8(0))
THRUD_WGMMA(32, THRUD_R16, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22",
            THRUD_D8(0), THRUD_D8(8))
THRUD_WGMMA(48, THRUD_R24, "{%24, %25, %26, %27}, %28, %29, 1, 1, %30",
            THRUD_D8(0), THRUD_D8(8), THRUD_D8(16))
THRUD_WGMMA(64, THRUD_R32, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38",
            THRUD_D32(0))
// clang-format on

}  // namespace thrud::cuda::ptx

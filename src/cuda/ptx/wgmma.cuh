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

// An operand made of tiles of 8 rows x 128 swizzled bytes. The strides are the bytes between tiles
// along a row (unused if the rows run along K), and between groups of 8 rows.
THRUD_DEVICE uint64_t swizzled_descriptor(SharedAddress start, int along_row, int across_rows) {
  return matrix_descriptor(start, along_row, across_rows) | uint64_t{1} << 62;
}

THRUD_DEVICE uint64_t advanced(uint64_t descriptor, int bytes) {
  return (descriptor & ~uint64_t{0xFFFFFFFF}) | (static_cast<uint32_t>(descriptor) + bytes / 16);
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
  for (int i = 0; i < kSize; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

THRUD_DEVICE void pin(Fragment& a) {
#pragma unroll
  for (uint32_t& pair : a.x) asm volatile("" : "+r"(pair)::"memory");
}

// Inline assembly cannot loop over operands, so each width lists its own.
// clang-format off
#define THRUD_D4(i) "+f"(d[(i)]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define THRUD_D8(i) THRUD_D4(i), THRUD_D4((i) + 4)
#define THRUD_D32(i) THRUD_D8(i), THRUD_D8((i) + 8), THRUD_D8((i) + 16), THRUD_D8((i) + 24)
#define THRUD_R8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define THRUD_R12 THRUD_R8 ", %8, %9, %10, %11"
#define THRUD_R16 THRUD_R12 ", %12, %13, %14, %15"
#define THRUD_R20 THRUD_R16 ", %16, %17, %18, %19"
#define THRUD_R24 THRUD_R20 ", %20, %21, %22, %23"
#define THRUD_R32 THRUD_R24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define THRUD_R64 THRUD_R32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define THRUD_R128 THRUD_R64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define THRUD_WGMMA(type, n, accumulators, operands, ...)                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                \
               " {" accumulators "}, " operands ";"                                           \
               : __VA_ARGS__                                                                  \
               : "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "l"(b),                  \
                 "n"(kAdd ? 1 : 0), "n"(kTransposed ? 1 : 0))

// d (64 x n) = a (64 x 16, registers) b (16 x n, shared memory), plus d if kAdd. The rows of b's
// 8 x 8 matrices run along K, or along N if kTransposed.
#define THRUD_DEFINE_WGMMA(n, ...)                                                            \
  template <Dtype kType, bool kAdd = true, bool kTransposed = false>                          \
  THRUD_DEVICE void wgmma(float (&d)[(n) / 2], const Fragment& a, uint64_t b) {               \
    if constexpr (kType == Dtype::kBf16) {                                                    \
      THRUD_WGMMA("bf16", n, __VA_ARGS__);                                                    \
    } else {                                                                                  \
      THRUD_WGMMA("f16", n, __VA_ARGS__);                                                     \
    }                                                                                         \
  }

THRUD_DEFINE_WGMMA(16, THRUD_R8, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14",
                   THRUD_D8(0))
THRUD_DEFINE_WGMMA(24, THRUD_R12, "{%12, %13, %14, %15}, %16, %17, 1, 1, %18",
                   THRUD_D8(0), THRUD_D4(8))
THRUD_DEFINE_WGMMA(32, THRUD_R16, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22",
                   THRUD_D8(0), THRUD_D8(8))
THRUD_DEFINE_WGMMA(40, THRUD_R20, "{%20, %21, %22, %23}, %24, %25, 1, 1, %26",
                   THRUD_D8(0), THRUD_D8(8), THRUD_D4(16))
THRUD_DEFINE_WGMMA(48, THRUD_R24, "{%24, %25, %26, %27}, %28, %29, 1, 1, %30",
                   THRUD_D8(0), THRUD_D8(8), THRUD_D8(16))
THRUD_DEFINE_WGMMA(64, THRUD_R32, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38",
                   THRUD_D32(0))
THRUD_DEFINE_WGMMA(128, THRUD_R64, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70",
                   THRUD_D32(0), THRUD_D32(32))
THRUD_DEFINE_WGMMA(256, THRUD_R128, "{%128, %129, %130, %131}, %132, %133, 1, 1, %134",
                   THRUD_D32(0), THRUD_D32(32), THRUD_D32(64), THRUD_D32(96))

// The same with a in shared memory too.
#define THRUD_WGMMA_SHARED(type, n, accumulators, operands, ...)                              \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type                \
               " {" accumulators "}, " operands ", 1, 1, 0, 0;"                               \
               : __VA_ARGS__ : "l"(a), "l"(b), "n"(kAdd ? 1 : 0))

#define THRUD_DEFINE_WGMMA_SHARED(n, ...)                                                     \
  template <Dtype kType, bool kAdd = true>                                                    \
  THRUD_DEVICE void wgmma(float (&d)[(n) / 2], uint64_t a, uint64_t b) {                      \
    if constexpr (kType == Dtype::kBf16) {                                                    \
      THRUD_WGMMA_SHARED("bf16", n, __VA_ARGS__);                                             \
    } else {                                                                                  \
      THRUD_WGMMA_SHARED("f16", n, __VA_ARGS__);                                              \
    }                                                                                         \
  }

THRUD_DEFINE_WGMMA_SHARED(64, THRUD_R32, "%32, %33, %34", THRUD_D32(0))
THRUD_DEFINE_WGMMA_SHARED(128, THRUD_R64, "%64, %65, %66", THRUD_D32(0), THRUD_D32(32))
// clang-format on

}  // namespace thrud::cuda::ptx

// Copies and matrix loads. Shared memory is addressed by 32-bit offsets.
#pragma once

#include "cuda/ptx/arch.cuh"

namespace thrud::cuda::ptx {

using SharedAddress = uint32_t;

THRUD_DEVICE SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

// Data that is read once should leave L2 first.
THRUD_DEVICE uint64_t eviction_policy(bool read_once) {
  uint64_t policy = 0;
  if (read_once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

THRUD_DEVICE void copy_16_async(SharedAddress to, const void* from, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "l"(policy)
               : "memory");
}

// Reads only the first `bytes`, and fills the rest with zeros.
THRUD_DEVICE void copy_16_async(SharedAddress to, const void* from, int bytes, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
               "l"(from), "r"(bytes), "l"(policy)
               : "memory");
}

THRUD_DEVICE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

THRUD_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

THRUD_DEVICE void prefetch_bulk(const void* address, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// Ordinary stores must pass this before wgmma or a bulk copy touches the same shared memory.
THRUD_DEVICE void publish_to_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Lanes 8i to 8i + 7 give the rows of matrix i.
template <bool kTransposed, int kCount>
THRUD_DEVICE void load_matrices(uint32_t* x, SharedAddress row) {
#define THRUD_LOAD(order)                                                                    \
  if constexpr (kCount == 4) {                                                               \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                            \
                 : "r"(row));                                                                \
  } else {                                                                                   \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" order ".shared.b16 {%0, %1}, [%2];"         \
                 : "=r"(x[0]), "=r"(x[1])                                                    \
                 : "r"(row));                                                                \
  }
  if constexpr (kTransposed) {
    THRUD_LOAD(".trans")
  } else {
    THRUD_LOAD("")
  }
#undef THRUD_LOAD
}

THRUD_DEVICE void store_matrices(SharedAddress row, const uint32_t (&x)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]));
}

THRUD_DEVICE void store_matrices_transposed(SharedAddress row, uint32_t first, uint32_t second) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(row),
               "r"(first), "r"(second));
}

THRUD_DEVICE uint32_t transpose_matrix(uint32_t x) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(x));
  return x;
}

THRUD_DEVICE uint32_t load_shared(SharedAddress from) {
  uint32_t x = 0;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(x) : "r"(from));
  return x;
}

THRUD_DEVICE void store_shared(SharedAddress to, uint32_t x) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(x));
}

THRUD_DEVICE void store_shared(SharedAddress to, uint4 x) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(x.x), "r"(x.y), "r"(x.z),
               "r"(x.w));
}

}  // namespace thrud::cuda::ptx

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

// The same with L2's usual policy.
THRUD_DEVICE void copy_16_async(SharedAddress to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
               : "memory");
}

// These two wait for this thread's copies before the mark, and not for those after it.
THRUD_DEVICE void mark_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
THRUD_DEVICE void wait_for_marked_copies() { asm volatile("cp.async.wait_group 0;" ::: "memory"); }

THRUD_DEVICE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

THRUD_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// A whole warp calls this. The address may be null.
THRUD_DEVICE void prefetch_bulk(const void* address, int bytes) {
  if (!is_elected() || address == nullptr) return;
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

THRUD_DEVICE uint4 load_16_shared(SharedAddress from) {
  uint4 x{};
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(from));
  return x;
}

THRUD_DEVICE void store_shared(SharedAddress to, uint2 x) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(to), "r"(x.x), "r"(x.y));
}

THRUD_DEVICE void store_shared(SharedAddress to, uint32_t x) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(x));
}

THRUD_DEVICE void store_shared(SharedAddress to, uint4 x) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(x.x), "r"(x.y), "r"(x.z),
               "r"(x.w));
}

// Stores an accumulator's 16 x 8 tile, packed into `halves` of 8 rows, so that each of its columns
// becomes two runs of 16 bytes. The pitches are those between columns, and between the two runs.
THRUD_DEVICE void store_columns(SharedAddress to, int column_pitch, int half_pitch,
                                const uint32_t (&halves)[2]) {
  const int lane = lane_index();
  if constexpr (kHasStoreMatrix) {
    store_matrices_transposed(to + lane % 8 * column_pitch + lane / 8 % 2 * half_pitch, halves[0],
                              halves[1]);
  } else {
    to += lane / 4 * column_pitch + lane % 4 * 4;
    store_shared(to, transpose_matrix(halves[0]));
    store_shared(to + half_pitch, transpose_matrix(halves[1]));
  }
}

}  // namespace thrud::cuda::ptx

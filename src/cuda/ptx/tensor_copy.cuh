// TMA: one thread asks for a whole tile, and a barrier counts its bytes as they land. It needs
// sm_90.
#pragma once

#include <cuda.h>

#include "cuda/ptx/barrier.cuh"

namespace thrud::cuda::ptx {

THRUD_DEVICE void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The box of `map` that begins at `column` of `row`.
THRUD_DEVICE void copy_box(SharedAddress to, const CUtensorMap& map, int column, int row,
                           PhaseBarrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d." THRUD_OWN_SHARED
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(
          to),
      "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

// The same in three dimensions, for a box that spans the first.
THRUD_DEVICE void copy_box_of_panels(SharedAddress to, const CUtensorMap& map, int row, int panel,
                                     PhaseBarrier& barrier) {
  asm volatile("cp.async.bulk.tensor.3d." THRUD_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes [%0], [%1, {0, %2, %3}], [%4];" ::"r"(to),
               "l"(&map), "r"(row), "r"(panel), "r"(shared_address(&barrier))
               : "memory");
}

THRUD_DEVICE void copy_bytes(SharedAddress to, const void* from, int bytes, PhaseBarrier& barrier) {
  asm volatile("cp.async.bulk." THRUD_OWN_SHARED
               ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(shared_address(&barrier))
               : "memory");
}

// Arrives, and holds the phase open until `bytes` more have landed.
THRUD_DEVICE void arrive_expecting(PhaseBarrier& barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(bytes)
               : "memory");
}

// True in one lane of the warp, and in a way that lets the compiler use uniform registers.
THRUD_DEVICE bool elect_one() {
  int elected = 0;
  asm volatile("{ .reg .pred one; elect.sync _|one, -1; selp.s32 %0, 1, 0, one; }" : "=r"(elected));
  return elected != 0;
}

}  // namespace thrud::cuda::ptx

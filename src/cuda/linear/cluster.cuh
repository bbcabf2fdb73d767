// A block's cluster. Only the Hopper back end has more than one block in it.
#pragma once

#include "cuda/ptx/arch.cuh"

namespace thrud::cuda::projection {

inline constexpr bool kHasClusters = ptx::kHasWgmma;

THRUD_DEVICE int rank_in_cluster() {
  int rank = 0;
  if constexpr (kHasClusters) asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Every thread of the cluster calls this.
THRUD_DEVICE void meet_cluster() {
  __syncwarp();
  if constexpr (kHasClusters) {
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  }
}

// The same place in the shared memory of another block.
THRUD_DEVICE const float* in_block(int rank, const float* mine) {
  if constexpr (kHasClusters) asm("mapa.u64 %0, %0, %1;" : "+l"(mine) : "r"(rank));
  return mine;
}

}  // namespace thrud::cuda::projection

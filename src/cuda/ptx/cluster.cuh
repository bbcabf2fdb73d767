// Clusters: blocks that run together and can reach each other's shared memory. They need sm_90.
#pragma once

#include "cuda/ptx/arch.cuh"

namespace thrud::cuda::ptx {

// Returns once every thread of the cluster has called it or ended. Making their writes visible too
// takes much longer.
template <bool kPublishesWrites>
THRUD_DEVICE void sync_cluster() {
  if constexpr (kPublishesWrites) {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  } else {
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
  }
}

// The same place in the shared memory of the cluster's block number `rank`.
template <class T>
THRUD_DEVICE T* in_block(T* own, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
  return own;
}

}  // namespace thrud::cuda::ptx

// The linear kernel and its launch, for any kind of sums.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/linear/head_start.cuh"
#include "cuda/linear/project.cuh"

namespace thrud::cuda::projection {

template <class Sums>
THRUD_DEVICE void run_block(const Job& job, const TensorMaps* maps) {
  __shared__ RingBarriers barriers;
  barriers.init(job);
  __syncthreads();
  const Place place{.block = static_cast<int>(blockIdx.y),
                    .rank = ptx::block_index(),
                    .first_x_row = static_cast<int>(blockIdx.z) * job.tiles.x_rows};
  project<Sums>(job, maps, place, barriers);
}

// Each format is compiled in a file of its own, so that they compile in parallel.
template <WeightFormat kFormat>
void launch_quantised(const Queue& queue, const Grid& grid, const Job& job,
                      const LinearInstance& instance);

}  // namespace thrud::cuda::projection

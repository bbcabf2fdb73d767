// The instances for a quantised format, as LinearInstance::serving() lists them.
#pragma once

#include "cuda/linear/kernel.cuh"
#include "cuda/linear/quantised_sums.cuh"

namespace thrud::cuda::projection {

template <class Sums, int kThreads = Sums::kInstance.most_warps() * ptx::kWarpSize>
__global__ void __launch_bounds__(kThreads, 1)
    quantised_tiles(const HeadStart head_start, const __grid_constant__ Job job,
                    const __grid_constant__ TensorMaps maps) {
  head_start.prefetch();
  if constexpr (!Sums::kInstance.wgmma || ptx::kHasWgmma) {
    if constexpr (ptx::kHasBulkCopy) {
      if (job.tiles.tensor_copies) prefetch_maps(job, maps);
    }
    run_block<Sums>(job, &maps);
  } else {
    __trap();  // The planner never picks it.
  }
}

using Launcher = void (*)(const Queue&, const Grid&, const HeadStart&, const Job&,
                          const TensorMaps&);

template <template <class, int> class Sums, class Codec, int... kXRows>
Launcher launcher_among(int x_rows) {
  Launcher found = nullptr;
  ((found = x_rows == kXRows
                ? launch<quantised_tiles<Sums<Codec, kXRows>>, HeadStart, Job, TensorMaps>
                : found),
   ...);
  return found;
}

template <class Codec>
Launcher launcher_for(const LinearInstance& instance) {
  return instance.wgmma ? launcher_among<WgmmaSums, Codec, 48, 64>(instance.x_rows)
                        : launcher_among<MmaSyncSums, Codec, 8, 16, 32, 64>(instance.x_rows);
}

template <WeightFormat kFormat>
void launch_quantised(const Queue& queue, const Grid& grid, const Job& job,
                      const LinearInstance& instance) {
  const Launcher launcher = job.problem.dtype == Dtype::kBf16
                                ? launcher_for<QuantisedCodec<kFormat, Dtype::kBf16>>(instance)
                                : launcher_for<QuantisedCodec<kFormat, Dtype::kFp16>>(instance);
  launcher(queue, grid, HeadStart(job, instance), job, tensor_maps(job, instance));
}

}  // namespace thrud::cuda::projection

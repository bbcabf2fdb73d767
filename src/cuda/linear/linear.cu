#include <mutex>

#include "cuda/launch.cuh"
#include "cuda/linear/linear.h"
#include "cuda/linear/project.cuh"

namespace thrud::cuda {
namespace {

using projection::Job;

template <class Codec, int kXRows>
__global__ void __launch_bounds__(kLinearThreads, kXRows == kNarrowXRows ? 2 : 1)
    linear_tiles(const __grid_constant__ Job job) {
  __shared__ projection::RingBarriers barriers;
  projection::project<Codec, kXRows>(
      job, ptx::block_index() >> projection::floor_log2(job.tiles.cluster),
      static_cast<int>(blockIdx.y) * job.tiles.x_rows, barriers);
}

// launch(), for a kernel whose blocks may form clusters.
template <auto kKernel>
void launch_tiles(const Queue& queue, const Grid& grid, const Job& job) {
  if (job.tiles.cluster == 1) return launch<kKernel>(queue, grid, job);
  static std::once_flag prepared[kMaxDevices];
  std::call_once(prepared[queue.device], allow_shared_memory,
                 reinterpret_cast<const void*>(kKernel), queue.device);
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeClusterDimension;
  attributes[0].val.clusterDim = {static_cast<unsigned>(job.tiles.cluster), 1, 1};
  attributes[1].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[1].val.programmaticStreamSerializationAllowed = queue.dependent_launch ? 1 : 0;
  const cudaLaunchConfig_t config{grid.blocks,
                                  dim3(grid.threads),
                                  static_cast<size_t>(grid.shared_bytes),
                                  static_cast<cudaStream_t>(queue.stream),
                                  attributes,
                                  2};
  check(cudaLaunchKernelEx(&config, kKernel, job), "to launch a kernel");
}

template <template <Dtype> class Codec>
auto launcher_for(Dtype dtype, bool wide) {
  if (dtype == Dtype::kBf16) {
    return wide ? launch_tiles<linear_tiles<Codec<Dtype::kBf16>, kWideXRows>>
                : launch_tiles<linear_tiles<Codec<Dtype::kBf16>, kNarrowXRows>>;
  }
  return wide ? launch_tiles<linear_tiles<Codec<Dtype::kFp16>, kWideXRows>>
              : launch_tiles<linear_tiles<Codec<Dtype::kFp16>, kNarrowXRows>>;
}

auto launcher_for(WeightFormat format, Dtype dtype, bool wide) {
  if (format == WeightFormat::kPlain) return launcher_for<projection::PlainCodec>(dtype, wide);
  if (format == WeightFormat::kFp8) return launcher_for<projection::Fp8Codec>(dtype, wide);
  return launcher_for<projection::Nvfp4Codec>(dtype, wide);
}

}  // namespace

void linear(const LinearProblem& problem, const LinearLaunch& plan, const Queue& queue) {
  constexpr int kMaxGridRows = 65535;
  const LinearTiles& tiles = plan.tiles;
  const auto launcher = launcher_for(problem.weight.format, problem.dtype, tiles.wide());
  for (int first = 0; first < problem.rows; first += kMaxGridRows * tiles.x_rows) {
    LinearProblem part = problem;
    part.rows = lesser(problem.rows - first, kMaxGridRows * tiles.x_rows);
    part.x = problem.x.from(first);
    part.residual = problem.residual.from(first);
    part.out = problem.out.from(first);
    const dim3 blocks(tiles.blocks * tiles.cluster, ceil_div(part.rows, tiles.x_rows));
    launcher(queue, {blocks, kLinearThreads, plan.shared_bytes}, Job(part, tiles));
  }
}

}  // namespace thrud::cuda

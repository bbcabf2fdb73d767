#include <mutex>

#include "cuda/linear/kernel.cuh"
#include "cuda/linear/linear.h"
#include "cuda/linear/plain_sums.cuh"

namespace thrud::cuda {
namespace projection {
namespace {

// A narrow kernel leaves room for a block of the next.
template <Dtype kType, int kXRows>
__global__ void __launch_bounds__(kPlainThreads, kXRows == kNarrowXRows ? 2 : 1)
    linear_tiles(const HeadStart head_start, const __grid_constant__ Job job) {
  head_start.prefetch();
  run_block<PlainSums<kType, kXRows>>(job, nullptr);
}

template <Dtype kType>
void launch_plain(const Queue& queue, const Grid& grid, const Job& job,
                  const LinearInstance& instance) {
  instance.x_rows == kNarrowXRows
      ? launch<linear_tiles<kType, kNarrowXRows>>(queue, grid, HeadStart(job, instance), job)
      : launch<linear_tiles<kType, kWideXRows>>(queue, grid, HeadStart(job, instance), job);
}

auto launcher_for(WeightFormat format, Dtype dtype) {
  switch (format) {
    case WeightFormat::kFp8:
      return launch_quantised<WeightFormat::kFp8>;
    case WeightFormat::kFp8Blocks:
      return launch_quantised<WeightFormat::kFp8Blocks>;
    case WeightFormat::kInt8:
      return launch_quantised<WeightFormat::kInt8>;
    case WeightFormat::kNvfp4:
    case WeightFormat::kNvfp4Swizzled:
      return launch_quantised<WeightFormat::kNvfp4>;
    case WeightFormat::kPlain:
      break;
  }
  return dtype == Dtype::kBf16 ? launch_plain<Dtype::kBf16> : launch_plain<Dtype::kFp16>;
}

// Never run. Like every block of a cluster, it has a multiprocessor to itself.
__global__ void fill_multiprocessor() {}

LinearFeatures ask_features(int device) {
  constexpr int kHopper = 90;
  LinearFeatures features{.tensor_copies = device_info(device).code_capability >= kHopper,
                          .resident_clusters = {}};
  if (!device_info(device).wgmma) return features;  // Clusters are compiled for Hopper alone.
  allow_shared_memory(reinterpret_cast<const void*>(fill_multiprocessor), device);
  for (unsigned size = 2; size <= kMaxLinearCluster; size *= 2) {
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {size, 1, 1};
    const auto shared_bytes = static_cast<size_t>(device_info(device).shared_per_block);
    const cudaLaunchConfig_t config{size, ptx::kWarpSize, shared_bytes, nullptr, &cluster, 1};
    check(cudaOccupancyMaxActiveClusters(&features.resident_clusters.at(size), fill_multiprocessor,
                                         &config),
          "to count the clusters that fit");
  }
  return features;
}

}  // namespace
}  // namespace projection

const LinearFeatures& linear_features(int device) {
  static std::once_flag asked[kMaxDevices];
  static LinearFeatures known[kMaxDevices];
  std::call_once(asked[device], [&] { known[device] = projection::ask_features(device); });
  return known[device];
}

void linear(const LinearProblem& problem, const LinearLaunch& plan, const Queue& queue) {
  const LinearTiles& tiles = plan.tiles;
  const int most_rows = kMaxGridHeight * tiles.x_rows;
  const auto launcher = projection::launcher_for(problem.weight.format, problem.dtype);
  for (int first = 0; first < problem.rows; first += most_rows) {
    const LinearProblem part = problem.slice(first, most_rows);
    const dim3 blocks(tiles.cluster, tiles.blocks, ceil_div(part.rows, tiles.x_rows));
    launcher(queue, {blocks, tiles.threads(), plan.shared_bytes, tiles.cluster}, {part, plan},
             plan.instance);
  }
}

}  // namespace thrud::cuda

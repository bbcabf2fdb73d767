#include "cuda/launch.cuh"
#include "cuda/linear/linear.h"
#include "cuda/linear/project.cuh"
#include "cuda/linear/wgmma_sums.cuh"

namespace thrud::cuda {
namespace {

using projection::Job;

// A small kernel leaves room for a block of the next. Decoding takes too many registers for that.
template <class Sums>
__global__ void __launch_bounds__(kLinearThreads,
                                  Sums::kXRows == kNarrowXRows && Sums::Codec::kBits == 16 ? 2 : 1)
    linear_tiles(const __grid_constant__ Job job) {
  if constexpr (Sums::kXRole != projection::Role::kXPanels || ptx::kHasWgmma) {
    __shared__ projection::RingBarriers barriers;
    barriers.init();
    __syncthreads();
    projection::project<Sums>(job, ptx::block_index(),
                              static_cast<int>(blockIdx.y) * job.tiles.x_rows, barriers);
  } else {
    __trap();  // The planner never picks it.
  }
}

template <class Codec>
auto launcher_for(const LinearTiles& tiles) {
  return tiles.wide() ? launch<linear_tiles<projection::WarpSums<Codec, kWideXRows>>, Job>
                      : launch<linear_tiles<projection::WarpSums<Codec, kNarrowXRows>>, Job>;
}

template <Dtype kType>
auto launcher_for(WeightFormat format, const LinearTiles& tiles) {
  if (tiles.wgmma) return launch<linear_tiles<projection::WgmmaSums<kType>>, Job>;
  if (format == WeightFormat::kPlain) return launcher_for<projection::PlainCodec<kType>>(tiles);
  if (format == WeightFormat::kFp8) return launcher_for<projection::Fp8Codec<kType>>(tiles);
  return launcher_for<projection::Nvfp4Codec<kType>>(tiles);
}

}  // namespace

void linear(const LinearProblem& problem, const LinearLaunch& plan, const Queue& queue) {
  constexpr int kMaxGridRows = 65535;
  if (problem.gated || problem.weight.format > WeightFormat::kNvfp4) {
    fail(Fault::kUnsupported, "this weight format or activation has no CUDA kernel");
  }
  const LinearTiles& tiles = plan.tiles;
  const auto launcher = problem.dtype == Dtype::kBf16
                            ? launcher_for<Dtype::kBf16>(problem.weight.format, tiles)
                            : launcher_for<Dtype::kFp16>(problem.weight.format, tiles);
  for (int first = 0; first < problem.rows; first += kMaxGridRows * tiles.x_rows) {
    LinearProblem part = problem;
    part.rows = lesser(problem.rows - first, kMaxGridRows * tiles.x_rows);
    part.x = problem.x.from(first);
    part.residual = problem.residual.from(first);
    part.out = problem.out.from(first);
    const dim3 blocks(tiles.blocks, ceil_div(part.rows, tiles.x_rows));
    launcher(queue, {blocks, kLinearThreads, plan.shared_bytes}, Job(part, tiles));
  }
}

}  // namespace thrud::cuda

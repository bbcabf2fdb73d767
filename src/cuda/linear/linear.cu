#include "cuda/launch.cuh"
#include "cuda/linear/linear.h"
#include "cuda/linear/project.cuh"

namespace thrud::cuda {
namespace {

using projection::Job;

// A small kernel leaves room for a block of the next. Decoding takes too many registers for that.
template <class Codec, int kXRows>
__global__ void __launch_bounds__(kLinearThreads,
                                  kXRows == kNarrowXRows && Codec::kBits == 16 ? 2 : 1)
    linear_tiles(const __grid_constant__ Job job) {
  __shared__ projection::RingBarriers barriers;
  barriers.init();
  __syncthreads();
  projection::project<Codec, kXRows>(job, ptx::block_index(),
                                     static_cast<int>(blockIdx.y) * job.tiles.x_rows, barriers);
}

template <template <Dtype> class Codec>
auto launcher_for(Dtype dtype, bool wide) {
  if (dtype == Dtype::kBf16) {
    return wide ? launch<linear_tiles<Codec<Dtype::kBf16>, kWideXRows>, Job>
                : launch<linear_tiles<Codec<Dtype::kBf16>, kNarrowXRows>, Job>;
  }
  return wide ? launch<linear_tiles<Codec<Dtype::kFp16>, kWideXRows>, Job>
              : launch<linear_tiles<Codec<Dtype::kFp16>, kNarrowXRows>, Job>;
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
    const dim3 blocks(tiles.blocks, ceil_div(part.rows, tiles.x_rows));
    launcher(queue, {blocks, kLinearThreads, plan.shared_bytes}, Job(part, tiles));
  }
}

}  // namespace thrud::cuda

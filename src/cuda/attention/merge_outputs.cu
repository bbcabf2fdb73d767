// thrud_merge.
#include "core/merge.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/arch.cuh"

namespace thrud::cuda {
namespace {

constexpr int kWarps = 4;

// A warp to a row.
__global__ void __launch_bounds__(kWarps* ptx::kWarpSize) merge_rows(const MergeProblem problem) {
  ptx::take_turn();
  const int row = ptx::block_index() * kWarps + ptx::warp_index();
  const int heads = problem.out.heads;
  if (row >= problem.out.tokens * heads) return;
  const MergeWeights weights = merge_weights(problem.lse_a[row], problem.lse_b[row]);
  for (int channel = ptx::lane_index(); channel < problem.out.dim; channel += ptx::kWarpSize) {
    merge_element(problem, weights, row / heads, row % heads, channel);
  }
  __syncwarp();  // The LSE may overwrite an input.
  if (problem.lse != nullptr && ptx::lane_index() == 0) problem.lse[row] = weights.lse;
}

}  // namespace

void merge(const MergeProblem& problem, const Queue& queue) {
  const int blocks = ceil_div(problem.out.tokens * problem.out.heads, kWarps);
  launch<merge_rows>(queue, {dim3(blocks), kWarps * ptx::kWarpSize}, problem);
}

}  // namespace thrud::cuda

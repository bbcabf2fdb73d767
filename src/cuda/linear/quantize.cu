#include "cuda/launch.cuh"
#include "cuda/linear/linear.h"
#include "cuda/ptx/arch.cuh"

namespace thrud::cuda {
namespace {

constexpr int kRowsPerBlock = 8;

// A warp takes a row.
__global__ void quantize_rows(const QuantizeProblem problem) {
  ptx::wait_for_predecessor();
  const int row = ptx::block_index() * kRowsPerBlock + ptx::warp_index();
  if (row >= problem.n) return;
  const uint8_t* source = problem.source.row(row);
  uint32_t largest = 0;
  for (int k = ptx::lane_index(); k < problem.k; k += ptx::kWarpSize) {
    largest = greater(largest, magnitude_bits(load_element(source, problem.dtype, k)));
  }
  const float scale = row_scale(problem.format, __reduce_max_sync(ptx::kAllLanes, largest));
  if (ptx::lane_index() == 0) problem.scales[row] = scale;
  for (int k = ptx::lane_index(); k < problem.k; k += ptx::kWarpSize) {
    problem.codes.row(row)[k] =
        weight_code(problem.format, load_element(source, problem.dtype, k), scale);
  }
}

}  // namespace

void quantize(const QuantizeProblem& problem, const Queue& queue) {
  launch<quantize_rows>(
      queue, {dim3(ceil_div(problem.n, kRowsPerBlock)), kRowsPerBlock * ptx::kWarpSize}, problem);
}

}  // namespace thrud::cuda

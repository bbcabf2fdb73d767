// The last step of attention over a cache with a value gain. It is a launch of its own so that the
// attention kernels pay nothing for the many layers that have none.
#include "cuda/launch.cuh"
#include "cuda/ptx/arch.cuh"

namespace thrud::cuda {
namespace {

// A block to a row of the output, and a thread to a channel.
__global__ void __launch_bounds__(kMaxHeadDim)
    multiply_by_gain(const Tensor out, const float* gain, Divisor group) {
  ptx::let_successor_start();
  const int head = ptx::block_index() % out.heads;
  const int channel = ptx::thread_index();
  uint8_t* row = out.row(ptx::block_index() / out.heads, head);
  const float* own_gain = gain + head / group * out.dim + channel;
  ptx::wait_for_predecessor();
  store_element(row, out.dtype, channel, load_element(row, out.dtype, channel) * *own_gain);
}

}  // namespace

void apply_value_gain(const AttentionProblem& problem, const Queue& queue) {
  const Tensor& out = problem.out;
  launch<multiply_by_gain>(queue, {dim3(out.tokens * out.heads), out.dim}, out,
                           problem.cache.value_gain, problem.group);
}

}  // namespace thrud::cuda

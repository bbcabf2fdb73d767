#include "cuda/launch.cuh"
#include "cuda/ptx/arch.cuh"

namespace thrud::cuda {
namespace {

// A thread owns one channel of one KV head and adds in token order, so the sums are repeatable.
__global__ void __launch_bounds__(kMaxHeadDim) add_samples(const SumsProblem problem) {
  ptx::take_turn();
  const int head = ptx::block_index();
  const int channel = ptx::thread_index();
  const Tensor& k = problem.k;
  const Tensor& q = problem.q;

  double keys = 0;
  double key_squares = 0;
  for (int token = 0; token < k.tokens; ++token) {
    const double x = load_element(k.row(token, head), k.dtype, channel);
    keys += x;
    key_squares += x * x;
  }
  const int group = q.heads / k.heads;
  double query_squares = 0;
  for (int token = 0; token < q.tokens; ++token) {
    for (int member = 0; member < group; ++member) {
      const double x = load_element(q.row(token, head * group + member), q.dtype, channel);
      query_squares += x * x;
    }
  }
  const int size = k.heads * k.dim;
  const int index = head * k.dim + channel;
  problem.sums[index] += keys;
  problem.sums[size + index] += key_squares;
  problem.sums[2 * size + index] += query_squares;
}

}  // namespace

void add_sums(const SumsProblem& problem, const Queue& queue) {
  launch<add_samples>(queue, {dim3(problem.k.heads), problem.k.dim}, problem);
}

}  // namespace thrud::cuda

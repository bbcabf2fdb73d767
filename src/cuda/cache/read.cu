#include "core/decode.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/arch.cuh"

namespace thrud::cuda {
namespace {

constexpr int kThreads = 16;

// Reading is for inspection, so a thread runs the plain decoder on a whole row. The rows are in
// shared memory because a stack this deep would make the driver reserve it for every thread.
__global__ void __launch_bounds__(kThreads) read_rows(const __grid_constant__ SlotProblem problem) {
  __shared__ float rows[kThreads][kMaxHeadDim + 1];
  ptx::take_turn();
  const int index = ptx::block_index() * kThreads + ptx::thread_index();
  const int heads = problem.cache.kv_heads;
  if (index >= problem.k.tokens * heads) return;
  const auto part = static_cast<Part>(blockIdx.y);
  read_row(problem.cache, part, problem.slots, index / heads, index % heads,
           part == Part::kKey ? problem.k : problem.v, rows[threadIdx.x]);
}

}  // namespace

void read(const SlotProblem& problem, const Queue& queue) {
  const int blocks = ceil_div(problem.k.tokens * problem.k.heads, kThreads);
  launch<read_rows>(queue, {dim3(blocks, 2), kThreads}, problem);
}

}  // namespace thrud::cuda

// Launches the attention kernels, and the merge that follows a tile kernel.
#include "cuda/attention/kernels.cuh"
#include "cuda/launch.cuh"

namespace thrud::cuda {
namespace {

constexpr Kernels kBuilt[] = {
#include "built_kernels.inc"
};

constexpr int kMergeThreads = 256;
constexpr int kMergeBlocksPerSm = 3;

const Kernels& kernels_for(const Cache& cache) {
  for (const Kernels& kernels : kBuilt) {
    if (kernels.format == cache.format && kernels.head_dim == cache.head_dim) return kernels;
  }
  fail(Fault::kUnsupported, "THRUD_CUDA_KERNELS left ", format_info(cache.format).name, "_",
       cache.head_dim, " out of this build");
}

// A worker whose run begins inside an item merges a share of it. An item in n pieces has n - 1
// such workers, so each block reads two pieces' worth at most, however the items were cut.
__global__ void __launch_bounds__(kMergeThreads, kMergeBlocksPerSm)
    merge_pieces(const __grid_constant__ AttentionProblem problem,
                 const __grid_constant__ Partials partials) {
  ptx::take_turn();
  const Piece piece = partials.first_pieces[blockIdx.x];
  if (piece.index > 0) merge_share(problem, piece, partials, piece.index - 1, piece.count - 1);
}

// Batch-invariant pieces follow from the request: blockIdx.x is a request and KV head.
__global__ void __launch_bounds__(kMergeThreads, 2)
    merge_invariant_pieces(const __grid_constant__ AttentionProblem problem,
                           const __grid_constant__ Schedule schedule,
                           const __grid_constant__ Partials partials) {
  // The tile kernel waited for the lengths before it let this one start.
  ptx::let_successor_start();
  const int heads = problem.cache.kv_heads;
  const RequestWork work =
      plan_request(problem, schedule, load_request(problem, ptx::block_index() / heads));
  const int first_item = ptx::block_index() % heads * work.row_tiles;
  ptx::wait_for_predecessor();
  if (work.cuts == 1) return;
  for (int item = first_item; item < first_item + work.row_tiles; ++item) {
    merge_share(problem, invariant_piece(problem, schedule, work, item, 0), partials,
                static_cast<int>(blockIdx.y), static_cast<int>(gridDim.y));
  }
}

Partials divide_workspace(const AttentionProblem& problem, const Schedule& schedule,
                          void* workspace, int32_t* counters) {
  auto* bytes = static_cast<uint8_t*>(workspace);
  auto* outputs = reinterpret_cast<float4*>(bytes + piece_list_bytes(schedule.workers));
  const int64_t quads = partial_rows(schedule, problem.shape()) * (problem.q.dim / 4);
  return {static_cast<Piece*>(workspace), outputs, reinterpret_cast<Denominator*>(outputs + quads),
          problem.batch_invariant ? nullptr : counters};
}

}  // namespace

void check_built(const Cache& cache) { kernels_for(cache); }

void attend_chunks(const AttentionProblem& problem, int min_rows, const Queue& queue) {
  kernels_for(problem.cache).chunks(problem, min_rows, queue);
}

void attend_tiles(const AttentionProblem& problem, const TileLaunch& tile, void* workspace,
                  int32_t* counters, const Queue& queue) {
  const Schedule& schedule = tile.schedule;
  const Partials partials = divide_workspace(problem, schedule, workspace, counters);
  kernels_for(problem.cache).tiles(problem, tile, partials, queue);
  if (partials.counters != nullptr || problem.requests == 0) return;
  const int threads = schedule.row_tile <= 16 ? kMergeThreads / 2 : kMergeThreads;
  if (problem.batch_invariant) {
    const int items = problem.requests * problem.cache.kv_heads;
    const int shares = greater(4 * queue.sm_count / items, 1);
    launch<merge_invariant_pieces>(queue, {dim3(items, shares), threads}, problem, schedule,
                                   partials);
  } else {
    launch<merge_pieces>(queue, {dim3(schedule.workers), threads}, problem, partials);
  }
}

}  // namespace thrud::cuda

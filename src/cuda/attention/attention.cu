// Launches the attention kernels, and the merge that follows a tile kernel.
#include "core/instances.h"
#include "cuda/attention/kernels.cuh"
#include "cuda/launch.cuh"
#include "plan/workspace.h"

namespace thrud::cuda {
namespace {

constexpr Kernels kBuilt[] = {
#include "built_kernels.inc"
};

constexpr int kMostMergeThreads = 2 * kWarpgroupThreads;

const Kernels& kernels_for(const Cache& cache) {
  for (const Kernels& kernels : kBuilt) {
    if (kernels.format == cache.format && kernels.head_dim == cache.head_dim) return kernels;
  }
  fail(Fault::kUnsupported, "THRUD_CUDA_KERNELS left ", format_info(cache.format).name, "_",
       cache.head_dim, " out of this build");
}

THRUD_DEVICE Team whole_block() {
  return {static_cast<int>(blockDim.x) / kWarpgroupThreads, Warpgroup::index()};
}

template <int kDim>
__global__ void __launch_bounds__(kMostMergeThreads, 3)
    merge_pieces(const __grid_constant__ AttentionProblem problem,
                 const __grid_constant__ Partials partials) {
  ptx::take_turn();
  const MergeJob job = partials.merge_jobs[blockIdx.x];
  run_merge<kDim>(problem, job, partials, whole_block());
}

// Batch-invariant pieces follow from the request: blockIdx.x is a request and KV head.
template <int kDim>
__global__ void __launch_bounds__(kMostMergeThreads, 2)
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
    const Piece first = invariant_piece(problem, schedule, work, item, 0);
    run_merge<kDim>(
        problem, merge_job(first, kDim, static_cast<int>(blockIdx.y), static_cast<int>(gridDim.y)),
        partials, whole_block());
  }
}

template <int kDim>
void launch_merge(const AttentionProblem& problem, const TileLaunch& tile, const Partials& partials,
                  const Queue& queue) {
  const Schedule& schedule = tile.schedule;
  const int size = schedule.row_tile > 16 && schedule.largest_team <= 2 ? 2 : 1;
  const int threads = size * kWarpgroupThreads;
  if (problem.batch_invariant) {
    // In a small batch one long request may have most of the pieces.
    const int items = problem.requests * problem.cache.kv_heads;
    const int shares = greater(4 / size * queue.sm_count / items, items <= 256 ? 8 : 1);
    launch<merge_invariant_pieces<kDim>>(queue, {dim3(items, shares), threads}, problem, schedule,
                                         partials);
  } else {
    launch<merge_pieces<kDim>>(queue, {dim3(schedule.workers), threads}, problem, partials);
  }
}

Partials divide_workspace(const AttentionProblem& problem, const Schedule& schedule,
                          void* workspace, int32_t* counters) {
  auto* bytes = static_cast<uint8_t*>(workspace);
  const WorkspaceLayout layout = workspace_layout(schedule, problem.shape());
  static_assert(sizeof(Denominator) == kDenominatorBytes);
  return {static_cast<MergeJob*>(workspace), reinterpret_cast<float4*>(bytes + layout.outputs_at),
          reinterpret_cast<Denominator*>(bytes + layout.denominators_at),
          problem.batch_invariant ? nullptr : counters};
}

}  // namespace

void check_built(const Cache& cache) { kernels_for(cache); }

void attend_chunks(const AttentionProblem& problem, int min_rows, const Queue& queue) {
  kernels_for(problem.cache).chunks(problem, min_rows, queue);
}

void attend_tiles(const AttentionProblem& problem, TileLaunch tile, void* workspace,
                  int32_t* counters, const Queue& queue) {
  tile.schedule = with_costs_that_fit(tile.schedule, problem);
  const Partials partials = divide_workspace(problem, tile.schedule, workspace, counters);
  kernels_for(problem.cache).tiles(problem, tile, partials, queue);
  if (partials.counters != nullptr || problem.requests == 0) return;
  with_instance(problem.cache.format, problem.cache.head_dim,
                [&]<Format, int kDim>() { launch_merge<kDim>(problem, tile, partials, queue); });
}

}  // namespace thrud::cuda

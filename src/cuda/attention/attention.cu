// Launches the attention kernels, and the merge that follows a tile kernel.
#include "cuda/attention/kernels.cuh"
#include "cuda/launch.cuh"
#include "cuda/traits.cuh"
#include "plan/workspace.h"

namespace thrud::cuda {
namespace {

constexpr int kMostMergeThreads = 2 * kWarpgroupThreads;

std::vector<Kernels> built_kernels() {
  std::vector<Kernels> built;
#include "built_kernels.inc"
  return built;
}

const Kernels& kernels_for(const Instance& instance) {
  static const std::vector<Kernels> built = built_kernels();
  const auto found = std::ranges::find(built, instance, &Kernels::instance);
  if (found != built.end()) return *found;
  fail(Fault::kUnsupported, "THRUD_CUDA_KERNELS left ", format_info(instance.format).name, "_",
       instance.general() ? "general" : std::to_string(instance.head.key_dim),
       " out of this build");
}

THRUD_DEVICE Team whole_block() {
  return {static_cast<int>(blockDim.x) / kWarpgroupThreads, Warpgroup::index()};
}

template <int kDim, bool kGeneral>
__global__ void __launch_bounds__(kMostMergeThreads, 3)
    merge_pieces(const __grid_constant__ AttentionProblem problem,
                 const __grid_constant__ Partials partials) {
  ptx::take_turn();
  const MergeJob job = partials.merge_jobs[blockIdx.x];
  run_merge<kDim, kGeneral>(problem, job, partials, whole_block());
}

// Batch-invariant pieces follow from the request: blockIdx.x is a request and KV head.
template <int kDim, bool kGeneral>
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
    run_merge<kDim, kGeneral>(
        problem, merge_job(first, kDim, static_cast<int>(blockIdx.y), static_cast<int>(gridDim.y)),
        partials, whole_block());
  }
}

template <int kDim, bool kGeneral>
void launch_merge(const AttentionProblem& problem, const TileLaunch& tile, const Partials& partials,
                  const Queue& queue) {
  const Schedule& schedule = tile.schedule;
  const int size = schedule.row_tile > 16 && schedule.largest_team <= 2 ? 2 : 1;
  const int threads = size * kWarpgroupThreads;
  if (problem.batch_invariant) {
    // In a small batch one long request may have most of the pieces.
    const int items = problem.requests * problem.cache.kv_heads;
    const int shares = greater(4 / size * queue.sm_count / items, items <= 256 ? 8 : 1);
    launch<merge_invariant_pieces<kDim, kGeneral>>(queue, {dim3(items, shares), threads}, problem,
                                                   schedule, partials);
  } else {
    launch<merge_pieces<kDim, kGeneral>>(queue, {dim3(schedule.workers), threads}, problem,
                                         partials);
  }
}

Partials divide_workspace(const AttentionProblem& problem, const Schedule& schedule,
                          void* workspace, int32_t* counters) {
  auto* bytes = static_cast<uint8_t*>(workspace);
  const WorkspaceLayout layout = workspace_layout(schedule, problem.shape());
  static_assert(sizeof(Denominator) == kDenominatorBytes);
  return {static_cast<MergeJob*>(workspace), reinterpret_cast<float4*>(bytes + layout.outputs_at),
          reinterpret_cast<Denominator*>(bytes + layout.denominators_at),
          problem.batch_invariant || instance_for(problem.shape()).general() ? nullptr : counters};
}

}  // namespace

void check_built(const Instance& instance) { kernels_for(instance); }

void attend_chunks(const AttentionProblem& problem, int min_rows, const Queue& queue) {
  kernels_for(instance_for(problem.shape())).chunks(problem, min_rows, queue);
}

void attend_tiles(const AttentionProblem& problem, TileLaunch tile, void* workspace,
                  int32_t* counters, const Queue& queue) {
  tile.schedule = with_costs_that_fit(tile.schedule, problem);
  const Partials partials = divide_workspace(problem, tile.schedule, workspace, counters);
  const Instance instance = instance_for(problem.shape());
  kernels_for(instance).tiles(problem, tile, partials, queue);
  if (partials.counters != nullptr || problem.requests == 0) return;
  with_any_traits(instance, [&]<class T>(T /*traits*/) {
    launch_merge<T::kOutputDim, T::kGeneral>(problem, tile, partials, queue);
  });
}

}  // namespace thrud::cuda

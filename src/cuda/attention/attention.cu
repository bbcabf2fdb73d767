// Launches the attention kernels, and the merge that follows a tile kernel.
#define THRUD_MARKS_PATHS

#include "cuda/attention/common/merge.cuh"
#include "cuda/attention/kernels.cuh"
#include "cuda/attention/tile/work.cuh"
#include "cuda/launch.cuh"
#include "cuda/traits.cuh"
#include "plan/chunk_schedule.h"
#include "plan/workspace.h"

namespace thrud::cuda {
namespace {

constexpr int kMostMergeThreads = 2 * kWarpgroupThreads;

std::vector<Kernels> built_kernels() {
  std::vector<Kernels> built;
#include "built_kernels.inc"
  add_chunk_kernels(built);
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

// This block's share of the merge, if the tile kernel cuts its items evenly. Its first warp calls
// this, and need not wait: the tile kernel waited for the lengths before it let this one start.
THRUD_DEVICE bool find_even_job(AttentionProblem problem, const TileLaunch& launch, int output_dim,
                                MergeJob& job) {
  // Neither gets here, and saying so leaves out their code.
  problem.batch_invariant = false;
  problem.rare.used = false;
  const EvenSplit& split = launch.split;
  const EvenSplit::Place place = split.place_of(ptx::block_index());
  const int shares = split.parts_of(place.item, static_cast<int>(gridDim.x));
  Census census{};
#pragma unroll 1
  for (int index = ptx::lane_index(); index < problem.requests; index += ptx::kWarpSize) {
    mark<Path::kUsual>();
    const RequestWork work = plan_request(problem, launch.schedule, load_request(problem, index));
    census.add(split.census_of(problem, launch.schedule, work));
    if (index != split.request_of(place.item)) continue;
    Piece item{};
    split.find_piece(problem, launch.schedule, work, {place.item, 0}, item);
    const bool merges = work.row_tiles == 1 && item.count > 1;
    job = merges ? merge_job(item, output_dim, place.part, shares) : MergeJob{};
  }
  return split.suits(problem, warp_census(census));
}

template <int kDim>
__global__ void __launch_bounds__(kMostMergeThreads, ptx::kHasWgmma ? 3 : 2)
    merge_pieces(const __grid_constant__ AttentionProblem problem,
                 const __grid_constant__ TileLaunch launch,
                 const __grid_constant__ Partials partials) {
  __shared__ MergeJob even_job;
  mark<Path::kUsual>();
  ptx::let_successor_start();
  const bool is_even = launch.merge_finds_jobs &&
                       __syncthreads_or(ptx::warp_index() == 0 &&
                                        find_even_job(problem, launch, kDim, even_job)) != 0;
  if (!is_even) ptx::wait_for_predecessor();
  MergeJob job = is_even ? even_job : partials.merge_jobs[blockIdx.x];
  if (gridDim.y > 1) {
    const int parts = static_cast<int>(gridDim.y);
    job.units = part_of(job.units, parts, greater(job.units.size(), 0) / parts,
                        static_cast<int>(blockIdx.y));
  }
  run_merge<kDim>(problem, job, partials, log_of_spare_ways(job));
}

// Batch-invariant pieces follow from the request: blockIdx.x is a request and KV head.
template <int kDim>
__global__ void __launch_bounds__(kMostMergeThreads, ptx::kHasWgmma ? 3 : 2)
    merge_invariant_pieces(const __grid_constant__ AttentionProblem problem,
                           const __grid_constant__ Schedule schedule,
                           const __grid_constant__ Partials partials) {
  mark<Path::kUsual>();
  // The tile kernel waited for the lengths before it let this one start.
  ptx::let_successor_start();
  const int heads = problem.cache.kv_heads;
#pragma unroll 1
  for (int row_tile = 0, row_tiles = 1; row_tile < row_tiles; ++row_tile) {
    mark<Path::kUsual>();
    // Planned again for each, since most requests have one, and the merge needs the registers.
    const int block = ptx::here(ptx::block_index());
    const RequestWork work = plan_request(problem, schedule, load_request(problem, block / heads));
    if (work.cuts == 1) break;
    row_tiles = work.row_tiles;
    const Piece first =
        invariant_piece(problem, schedule, work, block % heads * row_tiles + row_tile, 0);
    run_merge<kDim>(
        problem, merge_job(first, kDim, static_cast<int>(blockIdx.y), static_cast<int>(gridDim.y)),
        partials, kMostLogWays);
  }
  ptx::wait_for_predecessor();
}

template <int kDim>
void launch_merge(const AttentionProblem& problem, const TileLaunch& tile, const Partials& partials,
                  const Queue& queue) {
  const int jobs =
      problem.batch_invariant ? problem.requests * problem.cache.kv_heads : tile.merge_jobs();
  const Grid grid{dim3(jobs, tile.merge_blocks), tile.merge_threads};
  if (problem.batch_invariant) {
    launch<merge_invariant_pieces<kDim>>(queue, grid, problem, tile.schedule, partials);
  } else {
    launch<merge_pieces<kDim>>(queue, grid, problem, tile, partials);
  }
}

Partials divide_workspace(const AttentionProblem& problem, const Schedule& schedule,
                          void* workspace) {
  auto* bytes = static_cast<uint8_t*>(workspace);
  const WorkspaceLayout layout = workspace_layout(schedule, problem.shape());
  static_assert(sizeof(PartialHeader) == kPartialHeaderBytes);
  return {static_cast<MergeJob*>(workspace), reinterpret_cast<uint4*>(bytes + layout.outputs_at),
          reinterpret_cast<PartialHeader*>(bytes + layout.headers_at)};
}

}  // namespace

void check_built(const Instance& instance) { kernels_for(instance); }

void attend_chunks(const AttentionProblem& problem, int min_rows, const Queue& queue) {
  TileLaunch whole_items{};
  whole_items.schedule.min_rows = min_rows;
  kernels_for(instance_for(problem.shape())).chunks(problem, whole_items, {}, queue);
}

void attend_tiles(const AttentionProblem& problem, TileLaunch tile, void* workspace,
                  const Queue& queue) {
  tile.schedule = with_costs_that_fit(tile.schedule, problem);
  tile.split = EvenSplit(tile.schedule, problem);
  tile.merge_finds_jobs &= tile.split.cuts_items() && !problem.rare.used;
  const Partials partials = divide_workspace(problem, tile.schedule, workspace);
  const Instance instance = instance_for(problem.shape());
  const Kernels& kernels = kernels_for(instance);
  (tile.schedule.row_tile == kChunkRows ? kernels.chunks : kernels.tiles)(problem, tile, partials,
                                                                          queue);
  if (problem.requests == 0) return;
  const Instance as_wide = instance_for(instance.format, instance.head, true);
  with_traits<Kind::kGeneral>(as_wide, [&]<class T>(T /*traits*/) {
    launch_merge<T::kOutputDim>(problem, tile, partials, queue);
  });
}

}  // namespace thrud::cuda

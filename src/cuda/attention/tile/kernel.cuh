// The tile kernel: a block to a multiprocessor, in which each team takes its run of the schedule.
#pragma once

#include "cuda/attention/kernels.cuh"
#include "cuda/attention/tile/attention.cuh"
#include "cuda/launch.cuh"

namespace thrud::cuda {

// The likeliest to have no row to write.
THRUD_DEVICE bool is_last_thread() { return Warpgroup::fresh_thread() == kWarpgroupThreads - 1; }

THRUD_DEVICE MergeJob& own_job(const Partials& partials) {
  return partials.merge_jobs[Warpgroup::fresh_index() * gridDim.x + blockIdx.x];
}

// True if another piece may follow. Each warpgroup leaves one job for the merge, if only an empty
// one.
template <class Attention>
THRUD_DEVICE bool finish_piece(Attention& attention, const Work& work, const Partials& partials,
                               bool has_piece, bool first) {
  if (!has_piece) {
    if (is_last_thread() && first) own_job(partials) = {};
    return false;
  }
  attention.run(partials);
  if (is_last_thread() && work.is_first()) {
    own_job(partials) = work.merge_share(Attention::kOutputDim);
  }
  return work.may_have_more();
}

// Planning takes as long as a short request does. So a block that can start early plans, and finds
// and prefetches its first pages, while the previous kernel may yet change the lengths and the page
// table. It then reads those again beside q, and starts over in the rare case that they differ.
template <class Attention>
THRUD_DEVICE void attend_run(const AttentionProblem& problem, const TileLaunch& launch,
                             const Partials& partials, typename Attention::Shared& shared) {
  Work& work = shared.work;
  bool early = ptx::kHasDependentLaunch && problem.requests <= kWarpgroupThreads &&
               problem.tree_mask == nullptr &&
               (!Attention::kGeneral || problem.rare.max_spans == 0);
  if (!early) ptx::wait_for_predecessor();
  RequestInputs assumed = Work::read_own(problem);
  auto pipeline = Attention::make_pipeline(problem, launch, shared);

  for (bool first = true;; early = false) {
    const bool leads = first ? work.plan(problem, launch.schedule, assumed) : Work::rank() == 0;
    work.advance(problem, launch.schedule, leads);
    const bool has_piece = work.has_piece();
    Attention attention(problem, launch, pipeline, shared);
    const PageEntry entry = has_piece ? attention.prepare(partials) : PageEntry{};

    RequestInputs actual = assumed;
    int actual_page = entry.page;
    if (early) {
      if (has_piece) attention.prefetch();
      ptx::wait_for_predecessor();
      actual = Work::read_own(problem);
      actual_page = entry.read_again();
    }
    ptx::let_successor_start();
    if (has_piece) attention.begin();
    if (first) {
      // The whole block, since early plans may disagree even on the teams.
      if (__syncthreads_or(!actual.same_as(assumed) || actual_page != entry.page) != 0) {
        if (has_piece) pipeline.abandon();
        assumed = actual;
        continue;
      }
    } else if (has_piece) {
      work.team().sync();
    }

    if (!finish_piece(attention, work, partials, has_piece, first)) return;
    first = false;
    assumed = {};  // Frees its registers for the tiles.
    work.team().sync();
  }
}

template <class T, int kRows>
__global__ void __launch_bounds__(
    kWarpgroupThreads* TileShape{T::kInstance, kRows}.most_warpgroups(), 1)
    attend_tiles_kernel(const __grid_constant__ AttentionProblem problem,
                        const __grid_constant__ TileLaunch launch,
                        const __grid_constant__ Partials partials) {
  if constexpr (kRows <= kWidestMmaSyncTile || ptx::kHasWgmma) {
    using Attention = TileAttention<T, kRows>;
    extern __shared__ __align__(128) uint8_t tile_memory[];
    uint8_t* own = tile_memory + ptx::uniform(Warpgroup::index()) * launch.warpgroup_bytes;
    attend_run<Attention>(problem, launch, partials,
                          *reinterpret_cast<typename Attention::Shared*>(own));
    if (launch.clears_unowned_rows) clear_unowned_rows(problem);
  } else {
    __trap();  // The planner never picks it.
  }
}

template <class T, size_t kIndex = 0>
void launch_tiles(const AttentionProblem& problem, const TileLaunch& tile, const Partials& partials,
                  const Queue& queue) {
  constexpr int kRows = kRowTiles[kIndex];
  if constexpr (TileShape{T::kInstance, kRows}.is_compiled()) {
    if (tile.schedule.row_tile == kRows) {
      return launch<attend_tiles_kernel<T, kRows>>(
          queue,
          {dim3(queue.sm_count), tile.schedule.largest_team * kWarpgroupThreads, tile.shared_bytes},
          problem, tile, partials);
    }
  }
  if constexpr (kIndex + 1 < std::size(kRowTiles)) {
    launch_tiles<T, kIndex + 1>(problem, tile, partials, queue);
  }
}

}  // namespace thrud::cuda

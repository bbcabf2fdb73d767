// The tile kernel: a block to a multiprocessor, in which each team takes its share of the work.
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

// Each warpgroup leaves one job for the merge, if only an empty one, unless that finds its own.
// Of a full team's, the merge reads only the first.
template <int kOutputDim>
THRUD_DEVICE void leave_job(const Work& work, const TileLaunch& launch, const Partials& partials) {
  rarely_if(is_last_thread() && !(launch.merge_finds_jobs && work.is_even()), [&] {
    const Team team = launch.schedule.full_teams ? Team{} : work.team();
    own_job(partials) = work.has_piece()
                            ? merge_share(work.piece(), kOutputDim, team.size, team.member)
                            : MergeJob{};
  });
}

// Starts on q and the cache. If the piece was planned `early`, this waits for the previous kernel,
// reads `inputs` and the thread's page id again beside q, and is true if they have changed.
template <class Attention>
THRUD_DEVICE bool begin_piece(const AttentionProblem& problem, Attention& attention, bool has_piece,
                              bool early, RequestInputs& inputs) {
  const PageEntry entry = has_piece ? attention.prepare() : PageEntry{};
  const RequestInputs assumed = inputs;
  int page = entry.page;
  if (early) {
    if (has_piece) attention.prefetch();
    ptx::wait_for_predecessor();
  }
  if (has_piece) attention.ask_for_rows();
  ptx::let_successor_start();
  if (early) {
    inputs = Work::read_own(problem);
    page = entry.read_again();
  }
  if (has_piece) attention.begin();
  return !inputs.same_as(assumed) || page != entry.page;
}

// Planning takes as long as a short request does. So a block that can start early plans, and finds
// and prefetches its first pages, while the previous kernel may yet change the lengths and the page
// table. It starts over in the rare case that they do change.
template <class Attention>
THRUD_DEVICE void attend_run(const AttentionProblem& problem, const TileLaunch& launch,
                             const Partials& partials, typename Attention::Memory& memory) {
  mark<Path::kUsual>();
  Work& work = memory.work;
  bool early = ptx::kHasDependentLaunch && problem.requests <= kWarpgroupThreads &&
               problem.tree_mask == nullptr &&
               (!Attention::kGeneral || problem.rare.max_spans == 0);
  if (!early) ptx::wait_for_predecessor();
  RequestInputs inputs = Work::read_own(problem);
  auto stream = Attention::make_stream(problem, launch, memory);

  for (bool first = true;; early = false) {
    mark<Path::kUsual>();
    work.advance(problem, launch, first, inputs);
    const bool has_piece = ptx::uniform(work.has_piece());
    Attention attention(problem, launch, stream, memory);
    const bool changed = begin_piece(problem, attention, has_piece, early, inputs);
    if (first) {
      // The whole block, since early plans may disagree even on the teams.
      if (ptx::uniform(__syncthreads_or(changed) != 0)) {
        mark<Path::kRare>();
        if (has_piece) stream.abandon();
        continue;
      }
      mark<Path::kUsual>();
      leave_job<Attention::kOutputDim>(work, launch, partials);
    } else if (has_piece) {
      work.team().sync();
    }
    if (!has_piece) return;

    mark<Path::kUsual>();
    attention.run(partials);
    const bool is_done = !ptx::uniform(work.may_have_more());
    ptx::exit_if(is_done && !(launch.clears_unowned_rows && clears_unowned_rows()));
    if (is_done) return;
    first = false;
    inputs = {};  // Frees its registers for the tiles.
    Attention::Stream::Walk::publish_stores();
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
                          *reinterpret_cast<typename Attention::Memory*>(own));
    if (launch.clears_unowned_rows && clears_unowned_rows()) clear_unowned_rows(problem);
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

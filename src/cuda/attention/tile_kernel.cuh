// The tile kernel: each block takes its run of the schedule, piece by piece.
#pragma once

#include "cuda/attention/kernels.cuh"
#include "cuda/attention/tile_attention.cuh"
#include "cuda/launch.cuh"

namespace thrud::cuda {

// Planning takes as long as a short request does. So a block that can start early plans, and finds
// and prefetches its first pages, while the previous kernel may yet change the lengths and the page
// table. It then reads those again beside q, and starts over in the rare case that they differ.
template <class Attention>
THRUD_DEVICE void attend_run(const AttentionProblem& problem, const TileLaunch& launch,
                             const Partials& partials, typename Attention::Shared& shared,
                             float* memory) {
  Work& work = shared.work;
  auto pipeline = Attention::make_pipeline(problem, launch, shared, memory);
  bool early =
      ptx::kHasDependentLaunch && problem.requests <= kBlockThreads && problem.tree_mask == nullptr;
  if (!early) ptx::wait_for_predecessor();

  for (bool first = true;; early = false) {
    RequestInputs assumed{};
    if (first) {
      assumed = work.plan(problem, launch.schedule);
    } else {
      work.advance(problem, launch.schedule);
    }
    const bool has_piece = work.has_piece();
    Attention attention(problem, pipeline, shared, memory);
    const PageEntry entry = has_piece ? attention.prepare(partials) : PageEntry{};

    RequestInputs actual = assumed;
    int actual_page = entry.page;
    if (early) {
      if (has_piece) attention.prefetch(launch.prefetched_tiles);
      ptx::wait_for_predecessor();
      if (ptx::thread_index() < problem.requests)
        actual = read_request(problem, ptx::thread_index());
      actual_page = entry.read_again();
    }
    ptx::let_successor_start();
    if (has_piece) attention.begin();
    if (first && ptx::thread_index() == kBlockThreads - 1) {
      partials.first_pieces[blockIdx.x] = has_piece ? work.piece() : Piece{};
    }
    if (__syncthreads_or(!actual.same_as(assumed) || actual_page != entry.page) != 0) {
      if (has_piece) pipeline.abandon();
      continue;
    }

    if (!has_piece) return;
    attention.run(partials);
    if (!work.may_have_more()) return;
    first = false;
    __syncthreads();
  }
}

template <Format kFormat, int kDim, int kRows>
__global__ void __launch_bounds__(kBlockThreads, TileShape{kFormat, kDim, kRows}.most_blocks())
    attend_tiles_kernel(const __grid_constant__ AttentionProblem problem,
                        const __grid_constant__ TileLaunch launch,
                        const __grid_constant__ Partials partials) {
  if constexpr (kRows <= kWidestMmaSyncTile || ptx::kHasWgmma) {
    using Attention = TileAttention<kFormat, kDim, kRows>;
    __shared__ typename Attention::Shared shared;
    extern __shared__ __align__(128) float memory[];
    attend_run<Attention>(problem, launch, partials, shared, memory);
    if (launch.clears_unowned_rows) clear_unowned_rows(problem);
  } else {
    __trap();  // The planner never picks it.
  }
}

template <Format kFormat, int kDim, size_t kIndex>
void launch_tiles(const AttentionProblem& problem, const TileLaunch& tile, const Partials& partials,
                  const Queue& queue) {
  constexpr int kRows = kRowTiles[kIndex];
  if (tile.schedule.row_tile == kRows) {
    launch<attend_tiles_kernel<kFormat, kDim, kRows>>(
        queue, {dim3(tile.schedule.workers), kBlockThreads, tile.shared_bytes}, problem, tile,
        partials);
  } else if constexpr (kIndex + 1 < std::size(kRowTiles)) {
    launch_tiles<kFormat, kDim, kIndex + 1>(problem, tile, partials, queue);
  }
}

}  // namespace thrud::cuda

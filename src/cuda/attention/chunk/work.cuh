// The pieces that a block of the long-chunk kernel takes. Requests with rows enough to fill the GPU
// have a block for each item: see plan/chunk_schedule.h. Others are cut like the tile kernel's.
#pragma once

#include "cuda/attention/common/loads.cuh"
#include "cuda/attention/common/pages.cuh"
#include "cuda/attention/common/partials.cuh"
#include "plan/chunk_schedule.h"

namespace thrud::cuda {

inline constexpr int kChunkReaders = 2;  // Warpgroups, beside the one that fills the ring.
inline constexpr int kChunkThreads = (kChunkReaders + 1) * kWarpgroupThreads;

// Finds the block's item. Its first warp calls this.
THRUD_DEVICE void find_chunk_piece(const AttentionProblem& problem, int min_rows, Piece& piece) {
  if (ptx::lane_index() == 0) piece.rows = 0;
  __syncwarp();
  int index = ptx::block_index();
  for (int first = 0; first < problem.requests && index >= 0; first += ptx::kWarpSize) {
    Request request{};
    if (first + ptx::lane_index() < problem.requests) {
      request = load_request(problem, first + ptx::lane_index());
    }
    const int own = chunk_pieces(problem, request, min_rows);
    int through = own;
    for (int distance = 1; distance < ptx::kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(ptx::kAllLanes, through, distance);
      if (ptx::lane_index() >= distance) through += earlier;
    }
    if (through - own <= index && index < through) {
      piece = chunk_piece(problem, request, index - (through - own));
    }
    index -= __shfl_sync(ptx::kAllLanes, through, ptx::kWarpSize - 1);
  }
  __syncwarp();
}

// Puts `cursor` at the start of the block's run. A whole warp calls this, and each lane sums a few
// requests.
THRUD_DEVICE void find_chunk_run(const AttentionProblem& problem, const Schedule& schedule,
                                 Cursor& cursor) {
  if (ptx::lane_index() == 0) cursor = {};
  const int each = ceil_div(problem.requests, ptx::kWarpSize);
  const int first = ptx::lane_index() * each;
  RequestWork work{};
  Load own{};
#pragma unroll 1
  for (int index = lesser(first + each, problem.requests) - 1; index >= first; --index) {
    work = plan_request(problem, schedule, load_request(problem, index));
    own.add(load_of(problem, schedule, work));
  }
  Load through = own;
  const int lanes = lesser(problem.requests, ptx::kWarpSize);
  add_earlier_lanes(through, lanes);
  const Deal dealt = deal(problem, schedule, load_from_lane(through, lanes - 1));
  const Cost cost = own.cost(dealt.lead);
  const Cost begin = through.cost(dealt.lead) - cost;
  __syncwarp();
  if (ptx::block_index() * dealt.run - begin < cost) {
    cursor = {dealt, {work, begin}, ptx::block_index()};
  }
  __syncwarp();
}

// Lives in shared memory. Spans are numbered on from piece to piece, as the ring's barriers count
// them, and their numbers may repeat every kPeriod.
template <int kDim, int kSpanTiles, int kPeriod>
struct ChunkWork {
  Piece piece;
  View view;
  Range spans;
  BadPages bad_pages;
  Cursor cursor;

  // The whole block calls this before each piece, and it is false if none is left. Only a reader
  // has the registers to plan.
  template <bool kIsReader>
  THRUD_DEVICE bool take_next(const AttentionProblem& problem, const TileLaunch& launch,
                              const Partials& partials, bool is_first) {
    if (!is_first) {
      if (launch.has_block_for_each_item() || ptx::uniform(cursor.at_end())) return false;
      sync_block();
    }
    if (kIsReader && ptx::uniform(ptx::warp_index() == kTileBlocks)) {
      plan(problem, launch, partials, is_first);
    }
    sync_block();
    return ptx::uniform(piece.rows > 0);
  }

  [[nodiscard]] THRUD_DEVICE int position_of(uint32_t span) const {
    return (piece.tiles.begin + (static_cast<int>(span) - spans.begin) * kSpanTiles) * kTileTokens;
  }

 private:
  static constexpr int kWholeBlock = 0;  // A barrier.

  static THRUD_DEVICE void sync_block() {
    ptx::sync_threads(kWholeBlock, kChunkThreads);
    // Only for racecheck, which can miss the first: see docs/kernels.md.
    ptx::sync_threads(kWholeBlock, kChunkThreads);
  }

  THRUD_DEVICE void plan(const AttentionProblem& problem, const TileLaunch& launch,
                         const Partials& partials, bool is_first) {
    if (launch.has_block_for_each_item()) {
      find_chunk_piece(problem, launch.schedule.min_rows, piece);
    } else if (is_first) {
      find_chunk_run(problem, launch.schedule, cursor);
    }
    if (ptx::lane_index() == 0) {
      if (!launch.has_block_for_each_item()) {
        if (!cursor.next(problem, launch.schedule, piece)) piece = {};
        if (is_first) partials.merge_jobs[blockIdx.x] = merge_share(piece, kDim, 1, 0);
      }
      if (piece.rows > 0) begin_piece(problem, is_first ? 0 : spans.end % kPeriod);
    }
    __syncwarp();
  }

  THRUD_DEVICE void begin_piece(const AttentionProblem& problem, int first_span) {
    // The last span may reach into the next piece.
    const int end = piece.tiles.end * kTileTokens;
    view = View::without_tree(problem, piece);
    view.by_any.end = lesser(view.by_any.end, end);
    view.by_all.end = lesser(view.by_all.end, end);
    spans = {first_span, first_span + ceil_div(piece.tiles.size(), kSpanTiles)};
    bad_pages = {};
  }
};

}  // namespace thrud::cuda

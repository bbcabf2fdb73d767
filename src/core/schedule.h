// The work schedule, made where the lengths are, so that a captured call can replay with others.
//
// An item is a tile of query rows of one request and KV head. Its cost is the tiles of 64 tokens
// that it reads, plus a lead for starting. Items lie end to end, and each worker (a thread block or
// a thread) takes an equal run. The part of an item inside a run is a piece.
//
//   items    |.--------------------|.---|.---|.-------|      . lead   - tile
//   workers  |     0     |     1     |     2     |  3 |
//
// An item in one piece writes its output. Others write partials, which are merged. A worker has at
// most two of those, so the workspace does not grow with the context.
//
// A batch-invariant call cuts each item by a rule of its request alone, and deals whole pieces.
#pragma once

#include "core/mask.h"

namespace thrud {

inline constexpr int kTileTokens = 64;

struct Schedule {
  int32_t workers;
  int32_t row_tile;  // Rows of an item. Row i of a request is token i / group, head i % group.
  int32_t min_rows;  // Requests with other row counts are left to another launch.
  int32_t max_rows;
  int32_t lead;            // In tiles.
  int32_t sparse_workers;  // Little work goes to only this many workers, to have fewer partials...
  int32_t sparse_run;      // ...where little is at most this many tiles for each.

  // Batch-invariant calls only. They must not depend on the batch.
  int32_t max_pieces;        // Of an item.
  int32_t max_partial_rows;  // Of a request.
  int32_t piece_bias = 2;
};

// ---- The cost of a request ---------------------------------------------------------------------

struct RequestWork {
  Request request;
  int row_tiles;  // 0 if the request is not in this launch.
  int cuts;       // Batch-invariant pieces of each item. Otherwise 1.
  int span;       // The cost of each item, or of each such piece, less the lead.
};

THRUD_SHARED Range tiles_covering(Range positions) {
  return {positions.begin / kTileTokens, ceil_div(positions.end, kTileTokens)};
}

// The tiles that rows [first_row, first_row + rows) of a request read.
THRUD_SHARED Range tiles_of_rows(const AttentionProblem& problem, const Request& request,
                                 int first_row, int rows) {
  return tiles_covering(
      reach(problem, request, first_row / problem.group, (first_row + rows - 1) / problem.group));
}

// Short pieces suit a request that runs alone, and long ones a full batch. A length near the square
// root of the whole is fair to both.
THRUD_SHARED int invariant_piece_tiles(const AttentionProblem& problem, const Schedule& schedule,
                                       const Request& request, int tiles) {
  const int most = clamped(schedule.max_partial_rows / (request.tokens * problem.q.heads), 1,
                           schedule.max_pieces);
  int length = 2;
  THRUD_KEEP_LOOP
  while (length * length < tiles * schedule.piece_bias / 4) length *= 2;
  return greater(length, ceil_div(tiles, most));
}

THRUD_SHARED RequestWork plan_request(const AttentionProblem& problem, const Schedule& schedule,
                                      const Request& request) {
  const int rows = request.tokens * problem.group;
  if (rows < schedule.min_rows || rows > schedule.max_rows) return {request, 0, 1, 0};

  // Even an item that reads nothing has its output to write.
  const int tiles =
      greater(tiles_covering(reach(problem, request, 0, request.tokens - 1)).size(), 1);
  RequestWork work{request, 1, 1, tiles};
  if (rows > schedule.row_tile) {
    work.row_tiles = ceil_div(rows, schedule.row_tile);
    const int first = tiles_of_rows(problem, request, 0, schedule.row_tile).size();
    const int last =
        tiles_of_rows(problem, request, rows - schedule.row_tile, schedule.row_tile).size();
    work.span = greater(ceil_div(first + last, 2), 1);
  }
  if (problem.batch_invariant) {
    const int length = invariant_piece_tiles(problem, schedule, request, tiles);
    work.cuts = ceil_div(tiles, length);
    if (work.cuts > 1) work.span = length;
  }
  return work;
}

// Sums over requests. Batch-invariant pieces count as items.
struct Load {
  int64_t tiles;
  int64_t items;
  int longest;

  THRUD_SHARED void add(const Load& other) {
    tiles += other.tiles;
    items += other.items;
    longest = greater(longest, other.longest);
  }

  [[nodiscard]] THRUD_SHARED int64_t cost(int lead) const { return tiles + items * lead; }
};

THRUD_SHARED Load load_of(const AttentionProblem& problem, const RequestWork& work) {
  const int64_t items = int64_t{work.row_tiles} * problem.cache.kv_heads * work.cuts;
  return {items * work.span, items, work.span};
}

// ---- Dealing -----------------------------------------------------------------------------------

// Worker w takes costs [w * run, (w + 1) * run).
struct Deal {
  int64_t run;
  int lead;
};

THRUD_SHARED Deal deal(const AttentionProblem& problem, const Schedule& schedule,
                       const Load& total) {
  const bool little = total.tiles <= int64_t{schedule.sparse_workers} * schedule.sparse_run;
  const int workers =
      little && total.items <= schedule.sparse_workers ? schedule.sparse_workers : schedule.workers;
  const Deal even{greater<int64_t>(ceil_div<int64_t>(total.cost(schedule.lead), workers), 1),
                  schedule.lead};
  if (total.items == 0 || total.tiles != total.items * total.longest) return even;

  // Equal items: runs that line up with them save pieces, unless too many workers would idle.
  if (total.items > workers || problem.batch_invariant) {
    const int64_t each = ceil_div<int64_t>(total.items, workers);
    const bool busy = total.items * 8 >= each * workers * 7;
    return busy || problem.batch_invariant ? Deal{each * total.longest, 0} : even;
  }
  const int run = ceil_div(total.longest, workers / static_cast<int>(total.items));
  if (run > even.run + even.run / 8 + schedule.lead) return even;
  return {run, ceil_div(total.longest, run) * run - total.longest};
}

// ---- A worker's pieces -------------------------------------------------------------------------

// A request, and the cost of all those before it.
struct Start {
  RequestWork work;
  int64_t cost;
};

// Moves to the request that `cost` lies in. False if there is none.
THRUD_SHARED bool seek(const AttentionProblem& problem, const Schedule& schedule, const Deal& dealt,
                       int64_t cost, Start& start) {
  while (true) {
    const int64_t end = start.cost + load_of(problem, start.work).cost(dealt.lead);
    if (cost < end) return true;
    const int next = start.work.request.index + 1;
    if (next >= problem.requests) return false;
    start = {plan_request(problem, schedule, load_request(problem, next)), end};
  }
}

struct Piece {
  Request request;
  int head;  // KV head.
  int first_row;
  int rows;
  Range tiles;  // May be empty.
  int index;    // Among the `count` pieces of its item.
  int count;
  int first_worker;  // Of its item; no other item in several pieces has the same. Not if invariant.

  // Partials are rows of one array. Piece 0 of the item begins at row `first_partial`, and piece
  // i > 0 at `later_partials + i * partial_stride`.
  int first_partial;
  int later_partials;
  int partial_stride;

  [[nodiscard]] THRUD_SHARED int partial_row(int piece) const {
    return piece == 0 ? first_partial : later_partials + piece * partial_stride;
  }
};

// Batch-invariant partials have a fixed home for each request or for each token, whichever takes
// fewer rows.
THRUD_SHARED bool partials_by_token(const Schedule& schedule, int q_heads, int requests,
                                    int tokens) {
  return int64_t{tokens} * q_heads * schedule.max_pieces <
         int64_t{requests} * schedule.max_partial_rows;
}

// The rows of partials that a launch can write. Never less for more requests or tokens.
THRUD_SHARED int64_t partial_rows(const Schedule& schedule, const AttentionShape& shape) {
  if (!shape.batch_invariant) {
    const int rows = shape.tokens * (shape.q_heads / shape.kv_heads);
    return int64_t{2} * schedule.workers * lesser(schedule.row_tile, rows);
  }
  return partials_by_token(schedule, shape.q_heads, shape.requests, shape.tokens)
             ? int64_t{shape.tokens} * shape.q_heads * schedule.max_pieces
             : int64_t{shape.requests} * schedule.max_partial_rows;
}

// An item whole, but for its place among the partials.
THRUD_SHARED Piece item_of(const AttentionProblem& problem, const Schedule& schedule,
                           const RequestWork& work, int item) {
  Piece piece{};
  piece.request = work.request;
  piece.head = item;
  piece.rows = work.request.tokens * problem.group;
  if (work.row_tiles > 1) {
    // Causal row tiles grow in cost. Taken from both ends in turn, neighbours sum to the mean.
    piece.head = item / work.row_tiles;
    const int turn = item % work.row_tiles;
    const int row_tile = turn % 2 == 0 ? turn / 2 : work.row_tiles - 1 - turn / 2;
    piece.first_row = row_tile * schedule.row_tile;
    piece.rows = lesser(schedule.row_tile, piece.rows - piece.first_row);
  }
  // Batch-invariant cuts must not move with the row tile, so they cut the request's whole reach.
  if (work.row_tiles > 1 && work.cuts == 1) {
    piece.tiles = tiles_of_rows(problem, work.request, piece.first_row, piece.rows);
  } else {
    piece.tiles = tiles_covering(reach(problem, work.request, 0, work.request.tokens - 1));
  }
  return piece;
}

// Piece `index` of an item in a batch-invariant call.
THRUD_SHARED Piece invariant_piece(const AttentionProblem& problem, const Schedule& schedule,
                                   const RequestWork& work, int item, int index) {
  Piece piece = item_of(problem, schedule, work, item);
  piece.index = index;
  piece.count = work.cuts;
  if (work.cuts == 1) return piece;
  piece.tiles.begin += index * work.span;
  piece.tiles.end = lesser(piece.tiles.end, piece.tiles.begin + work.span);
  const int home = partials_by_token(schedule, problem.q.heads, problem.requests, problem.q.tokens)
                       ? work.request.first_token * problem.q.heads * schedule.max_pieces
                       : work.request.index * schedule.max_partial_rows;
  piece.partial_stride = work.request.tokens * problem.group;
  piece.first_partial = home + piece.head * work.cuts * piece.partial_stride + piece.first_row;
  piece.later_partials = piece.first_partial;
  return piece;
}

// A worker's place in its run.
class Cursor {
 public:
  Cursor() = default;

  // `start` is the request in which the run begins, or any before it.
  THRUD_SHARED Cursor(const Deal& dealt, const Start& start, int worker)
      : dealt_(dealt), start_(start), at_(worker * dealt.run), worker_(worker) {}

  [[nodiscard]] THRUD_SHARED bool at_end() const { return at_ >= (worker_ + 1) * dealt_.run; }

  // False when the run is done.
  THRUD_SHARED bool next(const AttentionProblem& problem, const Schedule& schedule, Piece& piece) {
    const int64_t end = (worker_ + 1) * dealt_.run;
    if (at_end() || !seek(problem, schedule, dealt_, at_, start_)) return false;
    const RequestWork& work = start_.work;
    const int stride = dealt_.lead + work.span;
    const auto number = static_cast<int>((at_ - start_.cost) / stride);
    const int64_t item_end = start_.cost + int64_t{number + 1} * stride;
    const int64_t tiles_start = item_end - work.span;

    // A whole piece goes to the run in which it ends.
    if (problem.batch_invariant ? item_end > end : tiles_start >= end) return false;
    piece = problem.batch_invariant
                ? invariant_piece(problem, schedule, work, number / work.cuts, number % work.cuts)
                : cut_piece(problem, schedule, number, tiles_start);
    at_ = item_end;
    return true;
  }

 private:
  [[nodiscard]] THRUD_SHARED Piece cut_piece(const AttentionProblem& problem,
                                             const Schedule& schedule, int item,
                                             int64_t tiles_start) const {
    const int span = start_.work.span;
    Piece piece = item_of(problem, schedule, start_.work, item);
    const Range all = piece.tiles;
    const auto tile_at = [&](int64_t cost) {
      const auto done = clamped<int64_t>(cost - tiles_start, 0, span);
      return all.begin + static_cast<int>(all.size() == span ? done : done * all.size() / span);
    };
    piece.tiles = {tile_at(at_), tile_at((worker_ + 1) * dealt_.run)};
    piece.first_worker = static_cast<int>(tiles_start / dealt_.run);
    piece.index = worker_ - piece.first_worker;
    piece.count = static_cast<int>((tiles_start + span - 1) / dealt_.run) - piece.first_worker + 1;
    piece.partial_stride = lesser(schedule.row_tile, problem.q.tokens * problem.group);
    piece.first_partial = (schedule.workers + piece.first_worker) * piece.partial_stride;
    piece.later_partials = piece.first_worker * piece.partial_stride;
    return piece;
  }

  Deal dealt_;
  Start start_;
  int64_t at_;
  int worker_;
};

// The whole of planning, done by one thread. A thread block does the same with a parallel scan.
inline Cursor start_worker(const AttentionProblem& problem, const Schedule& schedule, int worker) {
  Load total{};
  for (int request = 0; request < problem.requests; ++request) {
    total.add(load_of(problem, plan_request(problem, schedule, load_request(problem, request))));
  }
  Start before_first{};
  before_first.work.request.index = -1;
  return {deal(problem, schedule, total), before_first, worker};
}

}  // namespace thrud

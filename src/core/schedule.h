// The work schedule, made where the lengths are, so that a captured call can replay with others.
//
// An item is a tile of query rows of one request and KV head. Its cost is the tiles of 64 tokens
// that it reads, plus a lead for starting. Items lie end to end, and each worker (a CPU thread, or
// a team of warps) takes an equal run. The part of an item inside a run is a piece.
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

// The GPU plans while memory idles, so this file avoids 64-bit arithmetic and division.
using Cost = uint32_t;
inline constexpr Cost kMaxCost = INT32_MAX;

struct Schedule {
  int32_t workers;
  int32_t row_tile;  // Rows of an item. Row i of a request is token i / group, head i % group.
  int32_t min_rows;  // Requests with other row counts are left to another launch.
  int32_t max_rows;
  Cost lead;
  int32_t largest_team;  // Neighbours that can act as one worker, to have fewer partials. 1 to 4.

  // Batch-invariant calls only. They must not depend on the batch.
  int32_t max_pieces;        // Of an item.
  int32_t max_partial_rows;  // Of a request.

  int32_t cost_shift = 0;   // A unit of cost is 2^cost_shift tiles. See with_costs_that_fit().
  bool full_teams = false;  // Teams are the largest, whatever the lengths. Not if batch-invariant.
};

// ---- The cost of a request ---------------------------------------------------------------------

struct RequestWork {
  Request request;
  Range tiles;     // That any of its rows read.
  int row_tiles;   // 0 if the request is not in this launch.
  int cuts;        // Batch-invariant pieces of each item. Otherwise 1.
  int span_tiles;  // Of each item on average, or of each such piece.

  // The cost of those tiles.
  [[nodiscard]] THRUD_SHARED Cost span(const Schedule& schedule) const {
    return ((span_tiles - 1) >> schedule.cost_shift) + 1;
  }
};

THRUD_SHARED Range tiles_covering(Range positions) {
  return {static_cast<int>(static_cast<uint32_t>(positions.begin) / kTileTokens),
          static_cast<int>(ceil_div<uint32_t>(positions.end, kTileTokens))};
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
  const auto most = clamped<uint32_t>(
      static_cast<uint32_t>(schedule.max_partial_rows) / (request.tokens * problem.q.heads), 1,
      schedule.max_pieces);
  int length = 2;
  THRUD_KEEP_LOOP
  for (; 2 * length * length < tiles; length *= 2) mark<Path::kRare>();
  return greater(length, static_cast<int>(ceil_div<uint32_t>(tiles, most)));
}

// Cuts a request that is not one item for each KV head into row tiles and batch-invariant pieces.
THRUD_SHARED void subdivide(const AttentionProblem& problem, const Schedule& schedule,
                            RequestWork& work) {
  const Request& request = work.request;
  const int rows = request.tokens * problem.group;
  const int all = work.span_tiles;
  if (rows > schedule.row_tile) {
    work.row_tiles = static_cast<int>(ceil_div<uint32_t>(rows, schedule.row_tile));
    const int first = tiles_of_rows(problem, request, 0, schedule.row_tile).size();
    const int last =
        tiles_of_rows(problem, request, rows - schedule.row_tile, schedule.row_tile).size();
    work.span_tiles = greater(ceil_div(first + last, 2), 1);
  }
  if (problem.batch_invariant) {
    const int length = invariant_piece_tiles(problem, schedule, request, all);
    work.cuts = static_cast<int>(ceil_div<uint32_t>(all, length));
    if (work.cuts > 1) work.span_tiles = length;
  }
}

template <Path kPath = Path::kUsual>
THRUD_SHARED RequestWork plan_request(const AttentionProblem& problem, const Schedule& schedule,
                                      const Request& request) {
  const int rows = request.tokens * problem.group;
  const bool taken = rows >= schedule.min_rows && rows <= schedule.max_rows;
  const Range tiles = tiles_covering(reach(problem, request, 0, request.tokens - 1));

  // Even an item that reads nothing has its output to write.
  RequestWork work{request, tiles, taken ? 1 : 0, 1, greater(tiles.size(), 1)};
  rarely_if<kPath>(taken && (rows > schedule.row_tile || problem.batch_invariant),
                   [&] { subdivide(problem, schedule, work); });
  return work;
}

// Sums over requests. Batch-invariant pieces count as items.
struct Load {
  Cost spans;
  uint32_t items;
  Cost longest;

  // Only requests whose rows overlap can reach the limit.
  THRUD_SHARED void add(const Load& other) {
    spans = lesser(spans + other.spans, kMaxCost);
    items = lesser(items + other.items, kMaxCost);
    longest = greater(longest, other.longest);
  }

  [[nodiscard]] THRUD_SHARED Cost cost(Cost lead) const { return spans + items * lead; }
};

THRUD_SHARED Load load_of(const AttentionProblem& problem, const Schedule& schedule,
                          const RequestWork& work) {
  const uint32_t items = work.row_tiles * problem.cache.kv_heads * work.cuts;
  const Cost span = items == 0 ? 0 : work.span(schedule);
  return {items * span, items, span};
}

// ---- Dealing -----------------------------------------------------------------------------------

// Worker w takes costs [w * run, (w + 1) * run).
struct Deal {
  Cost run;
  Cost lead;
  int team;  // Each worker is this many of the schedule's.
};

// members / team, for a team of 1 to 4.
THRUD_SHARED int teams_in(int members, int team) {
  const auto count = static_cast<uint32_t>(members);
  return static_cast<int>(team == 3 ? count / 3 : count >> (team >> 1));
}

// One of `parts` that differ by a tile at most, the longer ones first. `least` is size / parts.
THRUD_SHARED Range part_of(Range tiles, int parts, int least, int part) {
  const int longer = tiles.size() - least * parts;
  const int begin = tiles.begin + part * least + lesser(part, longer);
  return {begin, begin + least + (part < longer ? 1 : 0)};
}

// What one member of a team takes of its tiles.
THRUD_SHARED Range member_tiles(Range tiles, int team, int member) {
  return part_of(tiles, team, teams_in(tiles.size(), team), member);
}

// A team has less to prepare and to merge than its members would apart, but between two pieces it
// leaves its multiprocessor idle. So teams form where few would have a second piece.
THRUD_SHARED int team_size(const AttentionProblem& problem, const Schedule& schedule,
                           uint32_t items, bool equal_items) {
  const int wanted =
      static_cast<int>(lesser<uint32_t>(items, schedule.workers)) * (equal_items ? 1 : 4);
  const int fewer = schedule.largest_team == 4 && wanted * 2 <= schedule.workers ? 2 : 1;
  const bool full = schedule.full_teams || wanted * schedule.largest_team <= schedule.workers;
  const int size = full ? schedule.largest_team : fewer;
  return problem.batch_invariant ? 1 : size;
}

// Batch-invariant pieces are dealt whole. If a run is a little over a multiple of the longest, a
// few workers get one more of those, and all the others wait. A smaller lead can make it exact.
THRUD_SHARED Deal fit_longest(const Deal& even, const Load& total, uint32_t workers) {
  const uint32_t each = even.run / (total.longest + even.lead);

  // Neighbours, which are on different multiprocessors, then get one each. That pays for the longer
  // runs of short pieces only if the long ones are far longer.
  if (each == 0 && total.longest > 4 * even.lead) return {total.longest + even.lead, even.lead, 1};
  const uint32_t places = each * workers;
  if (places * total.longest < total.spans || places >= total.items) return even;
  const Cost lead = (places * total.longest - total.spans) / (total.items - places);
  return lead < even.lead / 2 ? even : Deal{each * (total.longest + lead), lead, 1};
}

THRUD_SHARED Deal deal(const AttentionProblem& problem, const Schedule& schedule,
                       const Load& total) {
  if (total.items == 0 || total.spans + uint64_t{total.items} * schedule.lead >= kMaxCost)
    return {0, 0, 1};
  const bool equal_items = total.spans == uint64_t{total.items} * total.longest;
  const int team = team_size(problem, schedule, total.items, equal_items);
  const uint32_t workers = teams_in(schedule.workers, team);

  // A team reads that many times faster, and starts no sooner.
  const Cost lead = schedule.lead * team;
  const Deal even{ceil_div(total.cost(lead), workers), lead, team};
  if (!equal_items) {
    Deal fitted = even;
    rarely_if(problem.batch_invariant, [&] { fitted = fit_longest(even, total, workers); });
    return fitted;
  }

  // Equal items are cut into the same number of pieces, or dealt whole, unless too many workers
  // would idle. A piece has a tile for each member of a team.
  const uint32_t pieces = problem.batch_invariant ? 1 : greater(workers / total.items, 1U);
  const Cost piece =
      greater<Cost>(ceil_div(total.longest, pieces), lesser<Cost>(team, total.longest));
  const Deal aligned{piece * ceil_div(total.items, workers),
                     ceil_div(total.longest, piece) * piece - total.longest, team};
  const bool busy = aligned.run <= even.run + even.run / 8 + lead + team - 1;
  return busy || problem.batch_invariant ? aligned : even;
}

// ---- A worker's pieces -------------------------------------------------------------------------

// A request, and the cost of all those before it.
struct Start {
  RequestWork work;
  Cost cost;
};

// Moves to the request that `cost` lies in. False if there is none.
THRUD_SHARED bool seek(const AttentionProblem& problem, const Schedule& schedule, const Deal& dealt,
                       Cost cost, Start& start) {
  while (true) {
    const Cost end = start.cost + load_of(problem, schedule, start.work).cost(dealt.lead);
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
    return piece == 0 ? first_partial : later_row(piece);
  }

  [[nodiscard]] THRUD_SHARED int later_row(int piece) const {
    return later_partials + piece * partial_stride;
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

// Makes the unit of cost large enough that no lengths can take a sum past kMaxCost.
inline Schedule with_costs_that_fit(Schedule schedule, const AttentionProblem& problem) {
  const int64_t rows = int64_t{problem.q.tokens} * problem.q.heads;
  const int64_t items =
      lesser(rows, rows / schedule.row_tile + int64_t{problem.requests} * problem.cache.kv_heads);
  const int64_t pieces =
      items + (problem.batch_invariant ? partial_rows(schedule, problem.shape()) : 0);
  const auto span = [&] { return (problem.max_length / kTileTokens >> schedule.cost_shift) + 1; };
  const auto fits = [&] {
    const int64_t spans = (problem.batch_invariant ? 2 : 1) * (items + schedule.workers);
    return spans * (span() - 1) + (pieces + schedule.workers) * (schedule.lead + 1) < kMaxCost;
  };
  while (!fits() && span() > 1) ++schedule.cost_shift;
  if (!fits()) schedule.lead = 0;
  return schedule;
}

// All the rows of a request that share a KV head.
THRUD_SHARED Piece whole_item(const AttentionProblem& problem, const RequestWork& work, int head) {
  Piece piece{};
  piece.request = work.request;
  piece.head = head;
  piece.rows = work.request.tokens * problem.group;
  piece.tiles = work.tiles;
  return piece;
}

// An item whole, but for its place among the partials.
THRUD_SHARED Piece item_of(const AttentionProblem& problem, const Schedule& schedule,
                           const RequestWork& work, int item) {
  Piece piece = whole_item(problem, work, item);
  if (work.row_tiles == 1) return piece;

  // Causal row tiles grow in cost. Taken from both ends in turn, neighbours sum to the mean.
  piece.head = static_cast<int>(static_cast<uint32_t>(item) / work.row_tiles);
  const int turn = item - piece.head * work.row_tiles;
  const int row_tile = turn % 2 == 0 ? turn / 2 : work.row_tiles - 1 - turn / 2;
  piece.first_row = row_tile * schedule.row_tile;
  piece.rows = lesser(schedule.row_tile, piece.rows - piece.first_row);

  // Batch-invariant cuts must not move with the row tile, so they cut the request's whole reach.
  if (work.cuts == 1)
    piece.tiles = tiles_of_rows(problem, work.request, piece.first_row, piece.rows);
  return piece;
}

// Piece `index` of an item in a batch-invariant call.
THRUD_SHARED Piece invariant_piece(const AttentionProblem& problem, const Schedule& schedule,
                                   const RequestWork& work, int item, int index) {
  Piece piece = item_of(problem, schedule, work, item);
  piece.index = index;
  piece.count = work.cuts;
  if (work.cuts == 1) return piece;
  piece.tiles.begin += index * work.span_tiles;
  piece.tiles.end = lesser(piece.tiles.end, piece.tiles.begin + work.span_tiles);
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
      : dealt_(dealt),
        start_(start),
        at_(worker * dealt.run),
        end_(at_ + dealt.run),
        worker_(worker) {}

  [[nodiscard]] THRUD_SHARED const Deal& dealt() const { return dealt_; }
  [[nodiscard]] THRUD_SHARED bool at_end() const { return at_ >= end_; }

  // False when the run is done.
  THRUD_SHARED bool next(const AttentionProblem& problem, const Schedule& schedule, Piece& piece) {
    const RequestWork& work = start_.work;
    Cost span = 0;
    uint32_t number = 0;
    Cost item_end = 0;
    THRUD_KEEP_LOOP
    for (;; at_ = item_end) {
      if (at_end() || !seek(problem, schedule, dealt_, at_, start_)) return false;
      span = work.span(schedule);
      number = (at_ - start_.cost) / (dealt_.lead + span);
      item_end = start_.cost + (number + 1) * (dealt_.lead + span);

      // A whole piece goes to the run that has its middle.
      const Cost middle = item_end - 1 - (dealt_.lead + span) / 2;
      if ((problem.batch_invariant ? middle : item_end - span) >= end_) return false;
      if (!problem.batch_invariant || middle >= at_) break;
    }
    if (problem.batch_invariant) {
      piece = invariant_piece(problem, schedule, work, static_cast<int>(number / work.cuts),
                              static_cast<int>(number % work.cuts));
    } else {
      piece = item_of(problem, schedule, work, static_cast<int>(number));
      cut(piece, item_end - span, span);
      piece.partial_stride = lesser(schedule.row_tile, problem.q.tokens * problem.group);
      piece.first_partial = (schedule.workers + piece.first_worker) * piece.partial_stride;
      piece.later_partials = piece.first_worker * piece.partial_stride;
    }
    at_ = item_end;
    return true;
  }

 private:
  // Keeps the part of an item that lies in the run. Its tiles are spread over `span` from `begin`.
  THRUD_SHARED void cut(Piece& item, Cost begin, Cost span) const {
    const Range all = item.tiles;
    const auto size = static_cast<uint32_t>(all.size());
    const auto done_at = [&](Cost cost) { return lesser(greater(cost, begin) - begin, span); };
    Cost first = done_at(at_);
    Cost last = done_at(end_);
    if (size != span) {
      first = size / span * first + lesser(first, size % span);
      last = size / span * last + lesser(last, size % span);
    }
    item.tiles = {all.begin + static_cast<int>(first), all.begin + static_cast<int>(last)};
    item.first_worker = static_cast<int>(begin / dealt_.run);
    item.index = worker_ - item.first_worker;
    item.count = static_cast<int>((begin + span - 1) / dealt_.run) - item.first_worker + 1;
  }

  Deal dealt_;
  Start start_;
  Cost at_;
  Cost end_;
  int worker_;
};

// The whole of planning, done by one thread. A warpgroup does the same with a parallel scan.
inline Cursor start_worker(const AttentionProblem& problem, const Schedule& schedule, int worker) {
  Load total{};
  for (int request = 0; request < problem.requests; ++request) {
    total.add(load_of(problem, schedule,
                      plan_request(problem, schedule, load_request(problem, request))));
  }
  Start before_first{};
  before_first.work.request.index = -1;
  return {deal(problem, schedule, total), before_first, worker};
}

}  // namespace thrud

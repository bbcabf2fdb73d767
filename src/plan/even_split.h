// The plan for a batch whose requests are about as long as each other, such as a batch of one.
//
// The schedule in core/schedule.h takes a GPU as long to work out as a short request takes to read.
// Here the host says which items a team takes, and the GPU only checks that the lengths suit:
//
//   few items     each is cut into the same number of pieces, a piece to a team
//   many items    they are dealt out whole, in rounds
#pragma once

#include "core/schedule.h"

namespace thrud {

// What decides whether a batch suits. Sums over requests, for one KV head.
struct Census {
  Cost total;
  Cost longest;

  THRUD_SHARED void add(const Census& other) {
    total += other.total;
    longest = greater(longest, other.longest);
  }
};

class EvenSplit {
 public:
  EvenSplit() = default;

  // `schedule` must have costs that fit.
  EvenSplit(const Schedule& schedule, const AttentionProblem& problem)
      : kv_heads_(problem.cache.kv_heads),
        items_(greater(problem.requests * problem.cache.kv_heads, 1)),
        team_(team_size(problem, schedule, items_, true)),
        teams_(teams_in(schedule.workers, team_)),
        pieces_(greater(teams_ / items_, 1)),
        rounds_(ceil_div<int>(items_, teams_)),
        lead_(schedule.lead * team_) {
    // With one round, the lead is only how many tiles late a team may end. Wide tiles are slow.
    if (cuts_items() && schedule.row_tile > 16) lead_ /= 2;
  }

  [[nodiscard]] THRUD_SHARED int team() const { return team_; }
  [[nodiscard]] THRUD_SHARED bool cuts_items() const { return pieces_ > 1; }

  [[nodiscard]] THRUD_SHARED Census census_of(const AttentionProblem& problem,
                                              const Schedule& schedule,
                                              const RequestWork& work) const {
    if (work.row_tiles != 1) return {0, work.row_tiles == 0 ? 0 : kMaxCost};
    if (problem.batch_invariant) return {0, static_cast<Cost>(work.cuts)};
    return {work.span(schedule) + lead_, work.span(schedule)};
  }

  // Whether the busiest team would end about as soon as under the schedule, which takes longer to
  // plan and starts more pieces. A batch-invariant item needs a team for each of its own pieces.
  [[nodiscard]] THRUD_SHARED bool suits(const AttentionProblem& problem, Census census) const {
    if (census.longest == kMaxCost) return false;
    const auto longest = static_cast<int>(census.longest);
    if (problem.batch_invariant) return longest <= pieces_;
    const uint64_t busiest = (uint64_t{lead_} + (longest + pieces_ - 1) / pieces_) * rounds_;
    const uint64_t all = uint64_t{census.total} * static_cast<uint32_t>(kv_heads_);
    return busiest * teams_ <= all + all / 8 + uint64_t{2} * lead_ * teams_;
  }

  // An item, and which part of it.
  struct Place {
    int item;
    int part;
  };

  // Neighbours get different items, so that a short context goes to the first few.
  [[nodiscard]] THRUD_SHARED Place place_of(int number) const {
    const int part = number / items_;
    return {number - part * items_, part};
  }

  // How many of the numbers below `count` have that item.
  [[nodiscard]] THRUD_SHARED int parts_of(int item, int count) const {
    return (count - item + items_ - 1) / items_;
  }

  [[nodiscard]] THRUD_SHARED int request_of(int item) const { return item / kv_heads_; }

  // False if the item has no such piece. `work` is its request.
  THRUD_SHARED bool find_piece(const AttentionProblem& problem, const Schedule& schedule,
                               const RequestWork& work, Place place, Piece& piece) const {
    const int head = place.item - work.request.index * kv_heads_;
    rarely_if(
        problem.batch_invariant,
        [&] { piece = invariant_piece(problem, schedule, work, head, place.part); },
        [&] { piece = equal_part(problem, schedule, work, head, place); });
    return place.part < piece.count;
  }

  // Takes a team's next piece, or is false if it has none left. `work` saves reading one request.
  THRUD_SHARED bool next(const AttentionProblem& problem, const Schedule& schedule,
                         RequestWork work, Place& place, Piece& piece) const {
    THRUD_KEEP_LOOP
    while (!is_past_the_end(place)) {
      mark<Path::kUsual>();
      const Place own = place;
      place = after(own);
      const int index = request_of(own.item);
      rarely_if(index != work.request.index, [&] {
        work = plan_request<Path::kRare>(problem, schedule, load_request(problem, index));
      });
      if (work.row_tiles != 0) return find_piece(problem, schedule, work, own, piece);
    }
    return false;
  }

  // The same team's place in the next round.
  [[nodiscard]] THRUD_SHARED Place after(Place place) const {
    return {place.item + teams_, place.part};
  }

  [[nodiscard]] THRUD_SHARED bool is_past_the_end(Place place) const {
    return place.item >= items_;
  }

 private:
  [[nodiscard]] THRUD_SHARED Piece equal_part(const AttentionProblem& problem,
                                              const Schedule& schedule, const RequestWork& work,
                                              int head, Place place) const {
    Piece piece = whole_item(problem, work, head);
    piece.index = place.part;

    // A short context is cut into fewer pieces, so that each has a tile for every member.
    piece.count = lesser<int>(teams_in(work.span_tiles + team_ - 1, team_), pieces_);
    piece.tiles = part_of(work.tiles, pieces_, work.tiles.size() / pieces_, place.part);
    if (work.span_tiles < pieces_ * team_) {
      const int begin = work.tiles.begin + place.part * team_;
      piece.tiles = {begin, lesser(begin + team_, work.tiles.end)};
    }
    piece.partial_stride = lesser(schedule.row_tile, problem.q.tokens * problem.group);
    piece.first_partial = piece.later_partials = place.item * pieces_ * piece.partial_stride;
    return piece;
  }

  Divisor kv_heads_;
  Divisor items_;
  int team_;
  int teams_;
  Divisor pieces_;  // Of each item, at most.
  int rounds_;
  Cost lead_;  // A team reads that many times faster, and starts no sooner.
};

}  // namespace thrud

// A warpgroup's share of the work: by plan/even_split.h if that suits, or else by core/schedule.h.
#pragma once

#include "cuda/attention/common/loads.cuh"
#include "cuda/attention/common/team.cuh"

namespace thrud::cuda {

THRUD_DEVICE Census warp_census(Census own) {
  return {__reduce_add_sync(ptx::kAllLanes, own.total),
          __reduce_max_sync(ptx::kAllLanes, own.longest)};
}

// Lives in shared memory. Every thread of the warpgroup calls every method, after a barrier.
class Work {
 public:
  // Each thread plans a few requests. This is the first of them.
  THRUD_DEVICE static RequestInputs read_own(const AttentionProblem& problem) {
    const Range own = own_requests(problem);
    return own.size() > 0 ? read_request(problem, own.begin) : RequestInputs{};
  }

  // Takes the team's next piece. For its first, `inputs` are those of read_own().
  THRUD_DEVICE void advance(const AttentionProblem& problem, const TileLaunch& launch,
                            bool is_first, const RequestInputs& inputs) {
    Search search = Search::kNone;
    RequestWork known{.request = {.index = -1}};
    if (!is_first && rank() == 0) search = is_even_ ? Search::kEven : Search::kRun;
    if (is_first && (problem.requests > ptx::kWarpSize || ptx::uniform(rank() < ptx::kWarpSize))) {
      const Range own = own_requests(problem);
      known = plan_request(problem, launch.schedule, request_from(problem, own.begin, inputs));
      if (own.size() <= 0) known.row_tiles = 0;
      search = plan(problem, launch, known);
    }
    if (search != Search::kNone) take_next(problem, launch, search == Search::kEven, known);
    Warpgroup::sync();
  }

  // This thread's place among the planners. The first warp differs from one warpgroup to the
  // next, so that they do not all wait for one scheduler.
  THRUD_DEVICE static int rank() {
    return (Warpgroup::fresh_thread() + Warpgroup::fresh_index() * ptx::kWarpSize) &
           (kWarpgroupThreads - 1);
  }

  [[nodiscard]] THRUD_DEVICE bool has_piece() const { return state_.has_piece; }
  [[nodiscard]] THRUD_DEVICE bool is_even() const { return is_even_; }
  [[nodiscard]] THRUD_DEVICE bool has_same_rows() const { return state_.has_same_rows; }
  [[nodiscard]] THRUD_DEVICE bool may_have_more() const { return state_.may_have_more; }
  [[nodiscard]] THRUD_DEVICE const Team& team() const { return team_; }

  // The first members, which have tiles. The very first counts even if there are none.
  [[nodiscard]] THRUD_DEVICE int busy_members() const { return busy_members_; }

  // Its tiles are this warpgroup's alone.
  [[nodiscard]] THRUD_DEVICE const Piece& piece() const { return piece_; }

 private:
  enum class Search : int { kNone, kEven, kRun };

  struct alignas(4) State {
    bool has_piece;
    bool has_same_rows;  // As the piece before.
    bool may_have_more;
  };

  // Tells the thread in whose requests the team's work begins how to search for its first piece.
  // `work` is the first of the thread's requests.
  THRUD_DEVICE Search plan(const AttentionProblem& problem, const TileLaunch& launch,
                           const RequestWork& work) {
    const Schedule& schedule = launch.schedule;
    const EvenSplit& split = launch.split;
    const Range own = own_requests(problem);
    const Team team = Team::of(split.team());
    const EvenSplit::Place place = split.place_of(team.number());
    const int request = split.request_of(place.item);
    if (rank() == 0) state_ = {};

    Census census = split.census_of(problem, schedule, work);
    Load others{};
    rarely_if(own.size() > 1, [&] {
#pragma unroll 1
      for (int index = own.begin + 1; index < own.end; ++index) {
        mark<Path::kRare>();
        const RequestWork other =
            plan_request<Path::kRare>(problem, schedule, load_request(problem, index));
        census.add(split.census_of(problem, schedule, other));
        others.add(load_of(problem, schedule, other));
      }
    });
    const bool suits = ptx::uniform(split.suits(problem, sum_of(census, problem.requests)));
    if (rank() == 0) is_even_ = suits;
    if (!suits) return start_run(problem, schedule, work, others) ? Search::kRun : Search::kNone;

    if (request < own.begin || request >= own.end) return Search::kNone;
    team_ = team;
    place_ = place;
    return Search::kEven;
  }

  THRUD_DEVICE void take_next(const AttentionProblem& problem, const TileLaunch& launch,
                              bool is_even, const RequestWork& known) {
    Piece piece{};
    bool found = false;
    bool may_have_more = false;
    if (is_even) {
      EvenSplit::Place place = place_;
      found = launch.split.next(problem, launch.schedule, known, place, piece);
      may_have_more = !launch.split.is_past_the_end(place);
      place_ = place;
    } else {
      Cursor cursor = cursor_;
      found = cursor.next(problem, launch.schedule, piece);
      may_have_more = !cursor.at_end();
      cursor_ = cursor;
    }
    const bool same_rows = has_piece() & (piece.request.index == piece_.request.index) &
                           (piece.head == piece_.head) & (piece.first_row == piece_.first_row);
    state_ = {found, same_rows, may_have_more};
    const Team team = team_;
    busy_members_ = clamped(piece.tiles.size(), 1, team.size);
    piece.tiles = member_tiles(piece.tiles, team.size, team.member);
    piece_ = piece;
  }

  THRUD_DEVICE static Range own_requests(const AttentionProblem& problem) {
    const auto each = static_cast<int>(ceil_div<uint32_t>(problem.requests, kWarpgroupThreads));
    return {rank() * each, lesser((rank() + 1) * each, problem.requests)};
  }

  THRUD_DEVICE Census sum_of(Census own, int requests) {
    const Census of_warp = warp_census(own);
    __syncwarp();
    if (requests <= ptx::kWarpSize) return of_warp;
    if (ptx::lane_index() == 0) warp_censuses_[rank() / ptx::kWarpSize] = of_warp;
    Warpgroup::sync();
    Census total{};
    for (const Census& part : warp_censuses_) total.add(part);
    return total;
  }

  // True if the team's run begins in the thread's requests, which are `work` and the `others`.
  THRUD_DEVICE bool start_run(const AttentionProblem& problem, const Schedule& schedule,
                              const RequestWork& work, const Load& others) {
    Load own = load_of(problem, schedule, work);
    own.add(others);
    Load through = own;
    const Load total = scan(through, problem.requests);
    if (own.items == 0) return false;
    const Deal dealt = deal(problem, schedule, total);
    const Team team = Team::of(dealt.team);
    const Cost cost = own.cost(dealt.lead);
    const Cost begin = through.cost(dealt.lead) - cost;
    if (team.number() * dealt.run - begin >= cost) return false;
    team_ = team;
    cursor_ = {dealt, {work, begin}, team.number()};
    return true;
  }

  // Adds to `sum` those of all earlier threads, and returns the total. Threads past the requests
  // have nothing to add, and get nothing of use.
  THRUD_DEVICE Load scan(Load& sum, int requests) {
    const int lanes = lesser(requests, ptx::kWarpSize);
    add_earlier_lanes(sum, lanes);
    __syncwarp();
    if (requests <= ptx::kWarpSize) return load_from_lane(sum, lanes - 1);

    const int own_warp = rank() / ptx::kWarpSize;
    if (ptx::lane_index() == ptx::kWarpSize - 1) warp_loads_[own_warp] = sum;
    Warpgroup::sync();
    Load total{};
    for (int warp = 0; warp < kTileBlocks; ++warp) {
      total.add(warp_loads_[warp]);
      if (warp < own_warp) sum.add(warp_loads_[warp]);
    }
    return total;
  }

  alignas(16) Piece piece_;
  Team team_;
  int busy_members_;
  State state_;
  bool is_even_;
  EvenSplit::Place place_;
  Cursor cursor_;
  Census warp_censuses_[kTileBlocks];
  Load warp_loads_[kTileBlocks];
};

}  // namespace thrud::cuda

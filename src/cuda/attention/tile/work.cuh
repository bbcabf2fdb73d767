// A warpgroup's share of the schedule in core/schedule.h.
#pragma once

#include "cuda/attention/common/team.cuh"

namespace thrud::cuda {

// Lives in shared memory. Every thread of the warpgroup calls every method, after a barrier.
class Work {
 public:
  // Each thread plans a few requests. This is the last of them.
  THRUD_DEVICE static RequestInputs read_own(const AttentionProblem& problem) {
    const Range own = own_requests(problem);
    return own.size() > 0 ? read_request(problem, own.end - 1) : RequestInputs{};
  }

  // Finds where the team's run begins, and is true for the thread in whose requests that is.
  THRUD_DEVICE bool plan(const AttentionProblem& problem, const Schedule& schedule,
                         RequestInputs inputs) {
    const Range requests = own_requests(problem);
    RequestWork work{};
    Load own{};
#pragma unroll 1
    for (int index = requests.end - 1; index >= requests.begin; --index) {
      work = plan_request(problem, schedule, request_from(problem, index, inputs));
      own.add(load_of(problem, schedule, work));
      if (index > requests.begin) inputs = read_request(problem, index - 1);
    }
    if (rank() == 0) has_piece_ = false;
    Load through = own;
    const Load total = scan(through, problem.requests);
    if (own.items == 0) return false;

    // Neighbouring workers go to different multiprocessors, in case the last ones have no work.
    const Deal dealt = deal(problem, schedule, total);
    const int team = dealt.teams_in(Warpgroup::fresh_index());
    const int worker = team * static_cast<int>(gridDim.x) + ptx::block_index();
    const Cost cost = own.cost(dealt.lead);
    const Cost begin = through.cost(dealt.lead) - cost;
    if (worker * dealt.run - begin >= cost) return false;
    team_ = {dealt.team, Warpgroup::fresh_index() - team * dealt.team};
    cursor_ = {dealt, {work, begin}, worker};
    return true;
  }

  // Takes the next piece. One thread at most `leads`: the one that plan() chose, and later any.
  THRUD_DEVICE void advance(const AttentionProblem& problem, const Schedule& schedule, bool leads) {
    if (leads) {
      Cursor cursor = cursor_;
      Piece piece{};
      const bool found = cursor.next(problem, schedule, piece);
      has_same_rows_ = has_piece_ & (piece.request.index == piece_.request.index) &
                       (piece.head == piece_.head) & (piece.first_row == piece_.first_row);
      is_first_ = !has_piece_;
      has_piece_ = found;
      piece.tiles = cursor.dealt().part_of(piece.tiles, team_.member);
      piece_ = piece;
      cursor_ = cursor;
    }
    Warpgroup::sync();
  }

  // This thread's place among the planners. The first warp differs from one warpgroup to the
  // next, so that they do not all wait for one scheduler.
  THRUD_DEVICE static int rank() {
    return (Warpgroup::fresh_thread() + Warpgroup::fresh_index() * ptx::kWarpSize) &
           (kWarpgroupThreads - 1);
  }

  [[nodiscard]] THRUD_DEVICE bool has_piece() const { return has_piece_; }
  [[nodiscard]] THRUD_DEVICE bool is_first() const { return is_first_; }
  [[nodiscard]] THRUD_DEVICE bool has_same_rows() const { return has_same_rows_; }
  [[nodiscard]] THRUD_DEVICE bool may_have_more() const { return !cursor_.at_end(); }
  [[nodiscard]] THRUD_DEVICE const Team& team() const { return team_; }

  // Its tiles are this warpgroup's alone.
  [[nodiscard]] THRUD_DEVICE const Piece& piece() const { return piece_; }

  // The members of a team whose run begins inside an item merge a share of it each. An item in n
  // pieces has n - 1 such teams, so a team's shares come to two pieces' worth at most.
  [[nodiscard]] THRUD_DEVICE MergeJob merge_share(int output_dim) const {
    if (piece_.index == 0) return {};
    return merge_job(piece_, output_dim, (piece_.index - 1) * team_.size + team_.member,
                     (piece_.count - 1) * team_.size);
  }

 private:
  THRUD_DEVICE static Range own_requests(const AttentionProblem& problem) {
    const auto each = static_cast<int>(ceil_div<uint32_t>(problem.requests, kWarpgroupThreads));
    return {rank() * each, lesser((rank() + 1) * each, problem.requests)};
  }

  // Adds to `sum` those of all earlier threads, and returns the total. Threads past the requests
  // have nothing to add, and get nothing of use.
  THRUD_DEVICE Load scan(Load& sum, int requests) {
    const int lanes = lesser(requests, ptx::kWarpSize);
#pragma unroll 1
    for (int distance = 1; distance < lanes; distance *= 2) {
      const Load earlier = from_lane(sum, ptx::lane_index() - distance);
      if (ptx::lane_index() >= distance) sum.add(earlier);
    }
    __syncwarp();
    if (requests <= ptx::kWarpSize) return from_lane(sum, lanes - 1);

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

  THRUD_DEVICE static Load from_lane(const Load& load, int lane) {
    return {__shfl_sync(ptx::kAllLanes, load.spans, lane),
            __shfl_sync(ptx::kAllLanes, load.items, lane),
            __shfl_sync(ptx::kAllLanes, load.longest, lane)};
  }

  Load warp_loads_[kTileBlocks];
  Cursor cursor_;
  Piece piece_;
  Team team_;
  bool has_piece_;
  bool is_first_;
  bool has_same_rows_;  // As the piece before.
};

}  // namespace thrud::cuda

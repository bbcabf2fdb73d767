// A thread block's share of the schedule in core/schedule.h.
#pragma once

#include "core/tile.h"
#include "cuda/ptx/arch.cuh"

namespace thrud::cuda {

// Lives in shared memory. Every thread of the block calls every method, after a barrier.
class Work {
 public:
  // Finds the first piece. Each thread sums a few requests, and the one in whose requests the
  // block's run begins goes on from there. With a request or none for each thread, each is read
  // only once, and what the thread read is returned.
  THRUD_DEVICE RequestInputs plan(const AttentionProblem& problem, const Schedule& schedule) {
    const int each = ceil_div(problem.requests, kBlockThreads);
    const int first = ptx::thread_index() * each;
    RequestInputs inputs{};
    RequestWork work{};
    Load own{};
#pragma unroll 1
    for (int index = lesser(first + each, problem.requests) - 1; index >= first; --index) {
      inputs = read_request(problem, index);
      work = plan_request(problem, schedule, request_from(problem, index, inputs));
      own.add(load_of(problem, work));
    }
    if (ptx::thread_index() == 0) has_piece_ = false;
    Load through = own;
    const Load total = scan(through, problem.requests);

    if (own.items > 0) {
      const Deal dealt = deal(problem, schedule, total);
      const int64_t run_start = ptx::block_index() * dealt.run;
      const int64_t end = through.cost(dealt.lead);
      const int64_t begin = end - own.cost(dealt.lead);
      if (begin <= run_start && run_start < end) {
        Cursor cursor(dealt, {work, begin}, ptx::block_index());
        has_piece_ = cursor.next(problem, schedule, piece_);
        cursor_ = cursor;
      }
    }
    __syncthreads();
    return inputs;
  }

  THRUD_DEVICE void advance(const AttentionProblem& problem, const Schedule& schedule) {
    if (ptx::thread_index() == 0) has_piece_ = cursor_.next(problem, schedule, piece_);
    __syncthreads();
  }

  [[nodiscard]] THRUD_DEVICE bool has_piece() const { return has_piece_; }
  [[nodiscard]] THRUD_DEVICE const Piece& piece() const { return piece_; }
  [[nodiscard]] THRUD_DEVICE bool may_have_more() const { return !cursor_.at_end(); }

 private:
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

    if (ptx::lane_index() == ptx::kWarpSize - 1) warp_loads_[ptx::warp_index()] = sum;
    __syncthreads();
    Load total{};
    for (int warp = 0; warp < kBlockWarps; ++warp) {
      total.add(warp_loads_[warp]);
      if (warp < ptx::warp_index()) sum.add(warp_loads_[warp]);
    }
    return total;
  }

  THRUD_DEVICE static Load from_lane(const Load& load, int lane) {
    return {__shfl_sync(ptx::kAllLanes, load.tiles, lane),
            __shfl_sync(ptx::kAllLanes, load.items, lane),
            __shfl_sync(ptx::kAllLanes, load.longest, lane)};
  }

  Load warp_loads_[kBlockWarps];
  Cursor cursor_;
  Piece piece_;
  bool has_piece_;
};

}  // namespace thrud::cuda

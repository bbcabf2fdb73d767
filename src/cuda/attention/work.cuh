// A thread block's share of the schedule in core/schedule.h.
#pragma once

#include "core/tile.h"
#include "cuda/ptx/arch.cuh"

namespace thrud::cuda {

// Lives in shared memory. Every thread of the block calls every method.
class Work {
 public:
  // Finds the first piece, and returns once the previous kernel is done.
  //
  // Planning takes longer than a short request does. So where the block can start early it plans
  // from lengths that the previous kernel may yet change, and lets `prefetch` fetch what that plan
  // would read. Afterwards it only has to see that the lengths are still the same.
  template <class Prefetch>
  THRUD_DEVICE void start(const AttentionProblem& problem, const Schedule& schedule,
                          const Prefetch& prefetch) {
    bool guessing = ptx::kHasDependentLaunch && problem.requests <= kBlockThreads;
    if (!guessing) ptx::wait_for_predecessor();
    while (true) {
      const Request assumed = plan(problem, schedule);
      if (!guessing) break;
      if (has_piece_) prefetch(piece_);
      ptx::wait_for_predecessor();
      guessing = false;
      const bool changed = ptx::thread_index() < problem.requests &&
                           !load_request(problem, assumed.index).same_as(assumed);
      if (__syncthreads_or(changed) == 0) break;
    }
    ptx::let_successor_start();
  }

  THRUD_DEVICE void advance(const AttentionProblem& problem, const Schedule& schedule) {
    __syncthreads();
    if (ptx::thread_index() == 0) has_piece_ = cursor_.next(problem, schedule, piece_);
    __syncthreads();
  }

  [[nodiscard]] THRUD_DEVICE bool has_piece() const { return has_piece_; }
  [[nodiscard]] THRUD_DEVICE const Piece& piece() const { return piece_; }

 private:
  // Each thread sums a few requests, and the one in whose requests the block's run begins finds the
  // piece. With a request or none for each thread, each is read once; the thread's is returned.
  THRUD_DEVICE Request plan(const AttentionProblem& problem, const Schedule& schedule) {
    const int each = ceil_div(problem.requests, kBlockThreads);
    const int first = ptx::thread_index() * each;
    RequestWork work{};
    Load own{};
#pragma unroll 1
    for (int index = lesser(first + each, problem.requests) - 1; index >= first; --index) {
      work = plan_request(problem, schedule, index);
      own.add(load_of(problem, work));
    }

    Load through = warp_scan(own);
    if (ptx::lane_index() == ptx::kWarpSize - 1) warp_loads_[ptx::warp_index()] = through;
    if (ptx::thread_index() == 0) has_piece_ = false;
    __syncthreads();
    Load total{};
    for (int warp = 0; warp < kBlockWarps; ++warp) {
      total.add(warp_loads_[warp]);
      if (warp < ptx::warp_index()) through.add(warp_loads_[warp]);
    }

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
    return work.request;
  }

  // The sum over this lane and those before it.
  THRUD_DEVICE static Load warp_scan(Load sum) {
#pragma unroll 1
    for (int distance = 1; distance < ptx::kWarpSize; distance *= 2) {
      const Load earlier{__shfl_up_sync(ptx::kAllLanes, sum.tiles, distance),
                         __shfl_up_sync(ptx::kAllLanes, sum.items, distance),
                         __shfl_up_sync(ptx::kAllLanes, sum.longest, distance)};
      if (ptx::lane_index() >= distance) sum.add(earlier);
    }
    return sum;
  }

  Load warp_loads_[kBlockWarps];
  Cursor cursor_;
  Piece piece_;
  bool has_piece_;
};

}  // namespace thrud::cuda

// A block's share of a product, as steps that stream through a ring of stages.
#pragma once

#include "cuda/linear/job.h"
#include "cuda/ptx/barrier.cuh"

namespace thrud::cuda::projection {

// The rows of a matrix from `first` on, which go to a tile's rows from `to` on.
struct RowRun {
  int first;
  int count;
  int to;
};

// Where a block is in the grid.
struct Place {
  int block;  // Or cluster.
  int rank;   // In its cluster.
  int first_x_row;
};

// A set serves one job.
struct RingBarriers {
  ptx::PhaseBarrier filled[kMaxLinearStages];
  ptx::PhaseBarrier emptied[kMaxLinearStages];

  // The whole block calls this, and then meets. The lanes of one warp would take turns, slowly.
  THRUD_DEVICE void init(const Job& job) {
    if (ptx::lane_index() != 0) return;
    const auto warps = static_cast<int>(blockDim.x / ptx::kWarpSize);
#pragma unroll 1
    for (int stage = ptx::warp_index(); stage < kMaxLinearStages; stage += warps) {
      filled[stage].init(job.fillers);
      emptied[stage].init(job.tiles.summing_warps * job.emptying_lanes);
    }
  }
};

// The same pointer into shared memory. Otherwise ptxas works it out again at every use, from a
// special register that is slow to read.
template <class T>
THRUD_DEVICE T* kept(T* pointer) {
  return static_cast<T*>(__cvta_shared_to_generic(ptx::uniform(ptx::shared_address(pointer))));
}

// One thread's place in the ring. Each thread goes through every step, at its own pace.
class Ring {
 public:
  THRUD_DEVICE Ring(const Job& job, const Place& place, uint8_t* memory, RingBarriers& barriers)
      : job_(job),
        memory_(kept(memory)),
        barriers_(*kept(&barriers)),
        first_column_(job.first_column_of(place.block)),
        end_column_(job.first_column_of(place.block + 1)),
        step_(job.first_step_of(place.rank)),
        end_step_(job.first_step_of(place.rank + 1)) {}

  [[nodiscard]] THRUD_DEVICE bool done() const { return first_column_ >= end_column_; }

  // The pass's columns of the output, and the step's tile along K.
  [[nodiscard]] THRUD_DEVICE int first_column() const { return first_column_; }
  [[nodiscard]] THRUD_DEVICE int columns() const {
    return lesser<int>(job_.pass_columns, end_column_ - first_column_);
  }
  [[nodiscard]] THRUD_DEVICE int step() const { return step_; }
  [[nodiscard]] THRUD_DEVICE bool ends_pass() const { return step_ + 1 == end_step_; }

  [[nodiscard]] THRUD_DEVICE bool last_pass() const {
    return first_column_ + job_.pass_columns >= end_column_;
  }

  // The pass's rows of the weight. With a gate, half 1 is the up projection's.
  [[nodiscard]] THRUD_DEVICE RowRun weight_rows(int half) const {
    return {first_column_ + half * (job_.problem.weight.n / 2), columns(),
            half * job_.pass_columns};
  }

  template <class Body>
  THRUD_DEVICE void for_weight_rows(const Body& body) const {
#pragma unroll 1
    for (int half = 0; half <= (job_.problem.gated ? 1 : 0); ++half) body(weight_rows(half));
  }

  [[nodiscard]] THRUD_DEVICE uint8_t* stage() const { return memory_ + stage_ * job_.stage.bytes; }

  // What is free for the sums at the end of a pass: all the stages if no pass follows.
  [[nodiscard]] THRUD_DEVICE float4* spare() const {
    return reinterpret_cast<float4*>(last_pass() ? memory_ : stage());
  }

  THRUD_DEVICE ptx::PhaseBarrier& filled() { return barriers_.filled[stage_]; }

  THRUD_DEVICE void wait_until_empty() { barriers_.emptied[stage_].wait(lap_ - 1); }
  THRUD_DEVICE void wait_until_filled() { barriers_.filled[stage_].wait(lap_); }

  // Ordinary stores need an ordinary arrival.
  THRUD_DEVICE void fill_and_advance(bool only_asynchronous) {
    if (only_asynchronous) {
      barriers_.filled[stage_].arrive_after_copies();
    } else {
      ptx::wait_for_all_copies();
      barriers_.filled[stage_].arrive();
    }
    advance();
  }

  // A whole warp calls this.
  THRUD_DEVICE void empty_and_advance() {
    __syncwarp();
    if (ptx::lane_index() < job_.emptying_lanes) barriers_.emptied[stage_].arrive();
    advance();
  }

  THRUD_DEVICE void advance() {
    if (++step_ == end_step_) {
      step_ = 0;
      first_column_ += job_.pass_columns;
    }
    if (++stage_ == job_.tiles.stages) {
      stage_ = 0;
      lap_ ^= 1;
    }
  }

 private:
  const Job& job_;
  uint8_t* memory_;
  RingBarriers& barriers_;
  int first_column_;
  int end_column_;
  int step_;
  int end_step_;
  int stage_ = 0;
  int lap_ = 0;
};

}  // namespace thrud::cuda::projection

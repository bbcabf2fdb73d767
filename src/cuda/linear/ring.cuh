// A block's share of a product, as steps that stream through a ring of stages.
#pragma once

#include "core/linear_tiles.h"
#include "cuda/ptx/barrier.cuh"

namespace thrud::cuda::projection {

// A problem with its tiles, and the layout that the host has worked out from them.
struct Job {
  LinearProblem problem;
  LinearTiles tiles;
  int32_t stage_bytes;
  int32_t steps_per_pass;
  int32_t rows_each;      // Of the weight, for each block,
  int32_t longer_blocks;  // and one more for this many.

  Job() = default;
  Job(const LinearProblem& problem, const LinearTiles& tiles)
      : problem(problem),
        tiles(tiles),
        stage_bytes(tiles.stage_bytes()),
        steps_per_pass(ceil_div(problem.weight.k, tiles.depth)),
        rows_each(problem.weight.n / tiles.blocks),
        longer_blocks(problem.weight.n % tiles.blocks) {}

  [[nodiscard]] THRUD_DEVICE int first_row_of(int block) const {
    return block * rows_each + lesser(block, longer_blocks);
  }
};

// A set serves one job.
struct RingBarriers {
  ptx::PhaseBarrier filled[kMaxLinearStages];
  ptx::PhaseBarrier emptied[kMaxLinearStages];

  // The whole block calls this, and then meets.
  THRUD_DEVICE void init() {
    if (const int stage = ptx::warp_index(); stage < kMaxLinearStages && ptx::lane_index() == 0) {
      filled[stage].init(2 * kCopyingThreads);
      emptied[stage].init(kSummingThreads);
    }
  }
};

// One thread's place in the ring. Each thread goes through every step, at its own pace.
class Ring {
 public:
  THRUD_DEVICE Ring(const Job& job, int block, uint8_t* memory, RingBarriers& barriers)
      : job_(job),
        memory_(memory),
        barriers_(barriers),
        first_row_(job.first_row_of(block)),
        end_row_(job.first_row_of(block + 1)) {}

  [[nodiscard]] THRUD_DEVICE bool done() const { return first_row_ >= end_row_; }

  // The pass's rows of the weight, and the step's tile along them.
  [[nodiscard]] THRUD_DEVICE int first_row() const { return first_row_; }
  [[nodiscard]] THRUD_DEVICE int rows() const {
    return lesser(job_.tiles.rows, end_row_ - first_row_);
  }
  [[nodiscard]] THRUD_DEVICE int step() const { return step_; }
  [[nodiscard]] THRUD_DEVICE bool ends_pass() const { return step_ + 1 == job_.steps_per_pass; }

  // Whether the block is about to end, so that the next kernel may start.
  [[nodiscard]] THRUD_DEVICE bool near_end() const {
    return first_row_ + job_.tiles.rows >= end_row_ &&
           step_ + job_.tiles.lead >= job_.steps_per_pass;
  }

  [[nodiscard]] THRUD_DEVICE uint8_t* stage() const { return memory_ + stage_ * job_.stage_bytes; }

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

  THRUD_DEVICE void empty_and_advance() {
    barriers_.emptied[stage_].arrive();
    advance();
  }

 private:
  THRUD_DEVICE void advance() {
    if (++step_ == job_.steps_per_pass) {
      step_ = 0;
      first_row_ += job_.tiles.rows;
    }
    if (++stage_ == job_.tiles.stages) {
      stage_ = 0;
      lap_ ^= 1;
    }
  }

  const Job& job_;
  uint8_t* memory_;
  RingBarriers& barriers_;
  int first_row_;
  int end_row_;
  int step_ = 0;
  int stage_ = 0;
  int lap_ = 0;
};

}  // namespace thrud::cuda::projection

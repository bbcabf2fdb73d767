// Streams a piece through a ring of shared-memory stages: keys, values, keys, values, ...
//
// Each warp copies its own 16 tokens of every stage, and waits only for those. It alone reads them
// when they are keys. All warps read all the values, so a barrier must follow wait() and come
// before release() for those.
#pragma once

#include "cuda/attention/pages.cuh"

namespace thrud::cuda {

struct Stages {
  SharedAddress first;
  int count;
  bool reads_once;  // No other block is expected to want the same bytes.
};

template <int kStages>
using StageBarriers = ptx::PhaseBarrier[kBlockWarps][kStages];

template <class Codec, int kBlockPitch>
class Pipeline {
 public:
  template <int kStages>
  THRUD_DEVICE Pipeline(const PageWalk<Codec>& pages, StageBarriers<kStages>& barriers,
                        const Stages& stages)
      : pages_(pages), stages_(stages), landed_(barriers[warp_]) {
    if (ptx::lane_index() < kStages) landed_[ptx::lane_index()].init(PageWalk<Codec>::kArrivals);
    __syncwarp();
  }

  THRUD_DEVICE PageWalk<Codec>& pages() { return pages_; }

  // Starts a copy into every stage. The walk is at the start of a piece.
  THRUD_DEVICE void fill() {
#pragma unroll 1
    for (int stage = 0; stage < stages_.count; ++stage) copy_next();
  }

  // The next stage, once this warp's block of it has landed.
  [[nodiscard]] THRUD_DEVICE SharedAddress wait() const {
    landed_[stage_].wait(phase_);
    return stages_.first + stage_ * kStageBytes;
  }

  // Gives that stage to the next copy.
  THRUD_DEVICE void release() {
    copy_next();
    pages_.keep_ahead();
  }

  // Waits for every copy, so that fill() can start on another piece.
  THRUD_DEVICE void abandon() const {
#pragma unroll 1
    for (int stage = 0; stage < stages_.count; ++stage) {
      landed_[stage].wait(stage < stage_ ? phase_ ^ 1 : phase_);
    }
  }

  [[nodiscard]] THRUD_DEVICE SharedAddress start() const { return stages_.first; }

  [[nodiscard]] THRUD_DEVICE SharedAddress own_block(SharedAddress stage) const {
    return stage + warp_ * kBlockPitch;
  }

 private:
  static constexpr int kStageBytes = kBlockWarps * kBlockPitch;

  THRUD_DEVICE void copy_next() {
    pages_.copy_next(own_block(stages_.first + stage_ * kStageBytes), landed_ + stage_,
                     stages_.reads_once);
    const bool wraps = stage_ + 1 == stages_.count;
    stage_ = wraps ? 0 : stage_ + 1;
    phase_ ^= wraps ? 1 : 0;
  }

  PageWalk<Codec> pages_;
  Stages stages_;
  int warp_ = ptx::uniform(ptx::warp_index());
  ptx::PhaseBarrier* landed_;
  int stage_ = 0;
  int phase_ = 1;  // Filling goes once round the ring, which makes it 0.
};

}  // namespace thrud::cuda

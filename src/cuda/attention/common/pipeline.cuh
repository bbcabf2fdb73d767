// Streams a piece through a ring of shared-memory stages: keys, values, keys, values, ...
//
// Each warp copies its own 16 tokens of every stage, and waits only for those. It alone reads them
// when they are keys. All warps read all the values, so a barrier must follow wait() and come
// before release() for those.
#pragma once

#include "cuda/attention/common/pages.cuh"

namespace thrud::cuda {

struct Stages {
  SharedAddress first;
  int count;        // Even.
  bool reads_once;  // No other block is expected to want the same bytes.
};

template <int kStages>
using StageBarriers = ptx::PhaseBarrier[kTileBlocks][kStages];

// A stage holds kTiles tiles.
template <class Codec, int kBlockPitch, int kTiles = 1>
class Pipeline {
 public:
  using Walk = PageWalk<Codec, kTiles>;
  static constexpr int kTileBytes = kTileBlocks * kBlockPitch;

  template <int kStages>
  THRUD_DEVICE Pipeline(const Walk& pages, StageBarriers<kStages>& barriers, const Stages& stages)
      : pages_(pages), stages_(stages), landed_(barriers[warp_]) {
    if (ptx::lane_index() == 0) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) landed_[stage].init(Walk::kArrivals);
    }
    Walk::publish_stores();
    __syncwarp();
  }

  THRUD_DEVICE Walk& pages() { return pages_; }

  // Starts a copy into the next `count` stages. Each piece begins by filling them all.
  THRUD_DEVICE void fill(int count) {
#pragma unroll 1
    for (int stage = 0; stage < count; stage += 2) {
      copy_next<Part::kKey>();
      copy_next<Part::kValue>();
    }
  }

  // The next stage, once this warp's block of it has landed.
  template <Part kPart>
  [[nodiscard]] THRUD_DEVICE SharedAddress wait() const {
    landed_[stage<kPart>()].wait(phase_);
    return stages_.first + stage<kPart>() * kStageBytes;
  }

  // Gives that stage to the next copy.
  template <Part kPart>
  THRUD_DEVICE void release() {
    copy_next<kPart>();
    if constexpr (kPart == Part::kValue) pages_.keep_ahead();
  }

  // Waits for every copy, so that fill() can start on another piece.
  THRUD_DEVICE void abandon() const {
#pragma unroll 1
    for (int stage = 0; stage < stages_.count; ++stage) {
      mark<Path::kRare>();
      landed_[stage].wait(stage < key_stage_ ? phase_ ^ 1 : phase_);
    }
  }

  [[nodiscard]] THRUD_DEVICE SharedAddress own_block(SharedAddress stage) const {
    return stage + warp_ * kBlockPitch;
  }

 private:
  static constexpr int kStageBytes = kTiles * kTileBytes;

  template <Part kPart>
  [[nodiscard]] THRUD_DEVICE int stage() const {
    return key_stage_ + static_cast<int>(kPart);
  }

  template <Part kPart>
  THRUD_DEVICE void copy_next() {
    pages_.template copy<kPart>(own_block(stages_.first + stage<kPart>() * kStageBytes), kTileBytes,
                                landed_ + stage<kPart>(), stages_.reads_once);
    if constexpr (kPart == Part::kValue) {
      const bool wraps = key_stage_ + 2 == stages_.count;
      key_stage_ = wraps ? 0 : key_stage_ + 2;
      phase_ ^= wraps ? 1 : 0;
    }
  }

  Walk pages_;
  Stages stages_;
  int warp_ = ptx::uniform(Warpgroup::warp());
  ptx::PhaseBarrier* landed_;
  int key_stage_ = 0;
  int phase_ = 1;  // Filling goes once round the ring, which makes it 0.
};

}  // namespace thrud::cuda

// The two ways in which tiles reach shared memory. Each warp copies its own 16 tokens of a tile.
// It alone reads their keys, and all warps read all the values. For each tile, in this order:
//
//   await_keys       gives the warp's block of keys
//   release_keys     once the warp has read them
//   await_values     gives the tile's values, which other warps may read after the next barrier
//   pass_barrier     after that barrier
//   release_values   once the warp has read them
#pragma once

#include "cuda/attention/common/pipeline.cuh"

namespace thrud::cuda {

// One wait and one barrier for each. Past a tile's barrier, every warp is done
// with its keys and with the values of the tile before, and a later tile takes those two places.
template <class Codec, TileShape kShape>
class TileRing {
 public:
  using Walk = PageWalk<Codec>;
  using Barriers = ptx::PhaseBarrier[kMostTilesInFlight];

  static constexpr bool kWhole = kShape.keeps_blocks_whole();
  static constexpr int kValuePitch = kWhole ? Codec::kBlock.bytes() : Codec::kBlock.value_bytes;

  // A barrier of the warpgroup must follow.
  THRUD_DEVICE TileRing(const Walk& pages, Barriers& landed, SharedAddress start,
                        const TileLaunch& launch)
      : pages_(pages), launch_(launch), landed_(landed), start_(start) {
    static_assert(kMostTilesInFlight == kTileBlocks);
    if (ptx::lane_index() == 0) landed_[warp_].init(kTileBlocks * Walk::kArrivals);
    Walk::publish_stores();
  }

  THRUD_DEVICE Walk& pages() { return pages_; }

  // Each piece begins with launch.tiles_in_flight in all.
  THRUD_DEVICE void fill(int tiles) {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) copy_next();
  }

  // Waits for every copy, so that fill() can start on another piece.
  THRUD_DEVICE void abandon() const {
#pragma unroll 1
    for (int turn = 0; turn < launch_.tiles_in_flight; ++turn) {
      mark<Path::kRare>();
      landed_[turn].wait(turn < turn_ ? phase_ ^ 1 : phase_);
    }
  }

  [[nodiscard]] THRUD_DEVICE SharedAddress await_keys() const {
    landed_[turn_].wait(phase_);
    return own_keys(after(spare_));
  }

  THRUD_DEVICE void release_keys() {}

  [[nodiscard]] THRUD_DEVICE SharedAddress await_values() const { return values(after(spare_)); }

  THRUD_DEVICE void pass_barrier() {
    copy_next();
    pages_.keep_ahead();
  }

  THRUD_DEVICE void release_values() {}

 private:
  static constexpr int kKeyBytes = Codec::kBlock.values_at();
  static constexpr int kSlotBytes = kTileBlocks * kValuePitch;

  // Slots are named by their offsets.
  [[nodiscard]] THRUD_DEVICE int last_slot() const { return launch_.tiles_in_flight * kSlotBytes; }
  [[nodiscard]] THRUD_DEVICE int after(int slot) const {
    return slot == last_slot() ? 0 : slot + kSlotBytes;
  }

  [[nodiscard]] THRUD_DEVICE SharedAddress values(int slot) const {
    return start_ + slot + (kWhole ? kKeyBytes : 0);
  }

  // Keys that lie apart follow the last slot, and have a place for each turn.
  [[nodiscard]] THRUD_DEVICE SharedAddress own_keys(int slot) const {
    if constexpr (kWhole) return start_ + warp_ * kValuePitch + slot;
    return values(last_slot() + kSlotBytes) + (turn_ * kTileBlocks + warp_) * kKeyBytes;
  }

  THRUD_DEVICE void copy_next() {
    pages_.template copy_both<kWhole>(own_keys(spare_), values(spare_) + warp_ * kValuePitch,
                                      landed_[turn_], policy_);
    spare_ = after(spare_);
    const bool wraps = turn_ + 1 == launch_.tiles_in_flight;
    turn_ = wraps ? 0 : turn_ + 1;
    phase_ ^= wraps ? 1 : 0;
  }

  Walk pages_;
  const TileLaunch& launch_;
  ptx::PhaseBarrier* landed_;
  SharedAddress start_;
  uint64_t policy_ = ptx::eviction_policy(launch_.reads_once);
  int warp_ = ptx::uniform(Warpgroup::warp());
  int spare_ = 0;  // The slot that the next copy goes to.
  int turn_ = 0;   // Whose barrier the next tile to be read has, and the next to be copied.
  int phase_ = 1;  // Filling takes every turn once, which makes it 0.
};

// Where shared memory may hold just one tile: see common/pipeline.cuh.
template <class Codec, TileShape kShape>
class TileStages {
 public:
  using Walk = PageWalk<Codec>;
  using Barriers = StageBarriers<2 * kMostTilesInFlight>;

  static constexpr int kValuePitch = kShape.block_pitch();

  THRUD_DEVICE TileStages(const Walk& pages, Barriers& landed, SharedAddress start,
                          const TileLaunch& launch)
      : pipeline_(pages, landed, {start, 2 * launch.tiles_in_flight, launch.reads_once}) {}

  THRUD_DEVICE Walk& pages() { return pipeline_.pages(); }
  THRUD_DEVICE void fill(int tiles) { pipeline_.fill(2 * tiles); }
  THRUD_DEVICE void abandon() const { pipeline_.abandon(); }

  [[nodiscard]] THRUD_DEVICE SharedAddress await_keys() const {
    return pipeline_.own_block(pipeline_.template wait<Part::kKey>());
  }

  THRUD_DEVICE void release_keys() {
    __syncwarp();
    pipeline_.template release<Part::kKey>();
  }

  [[nodiscard]] THRUD_DEVICE SharedAddress await_values() const {
    return pipeline_.template wait<Part::kValue>();
  }

  THRUD_DEVICE void pass_barrier() {}

  THRUD_DEVICE void release_values() {
    Warpgroup::sync();
    pipeline_.template release<Part::kValue>();
  }

 private:
  Pipeline<Codec, kValuePitch> pipeline_;
};

template <class Codec, TileShape kShape>
using TileStream =
    std::conditional_t<kShape.has_ring(), TileRing<Codec, kShape>, TileStages<Codec, kShape>>;

}  // namespace thrud::cuda

// Walks a piece's pages, copying one warp's 16 tokens of each tile: keys, values, keys, ...
#pragma once

#include "cuda/attention/common/codecs.cuh"
#include "cuda/attention/common/team.cuh"
#include "cuda/attention/common/view.cuh"
#include "cuda/ptx/barrier.cuh"

namespace thrud::cuda {

// What a lane read from the page table.
struct PageEntry {
  const int32_t* address;  // Null if it had nothing to look up.
  int page;
  int block;  // In the page.

  [[nodiscard]] THRUD_DEVICE int read_again() const {
    return address == nullptr ? page : load_fresh(address);
  }
};

// Which warps met a page id outside the cache. Lives in shared memory.
struct alignas(16) BadPages {
  int met[kTileBlocks];

  [[nodiscard]] THRUD_DEVICE bool any() const { return (met[0] | met[1] | met[2] | met[3]) != 0; }
};

// A lane looks up one tile, so the table costs one load and one division in 32 tiles.
// Each copy takes the warp's block of kTiles tiles.
template <class Codec, int kTiles = 1>
class PageWalk {
 public:
  // Under ALiBi the last tiles weigh the most. Met first, they set the anchors once and for all.
  static constexpr bool kBackwards = Codec::kGeneral;

  // A packed block is contiguous, so one instruction can copy it.
  static constexpr bool kBulk = Codec::kPacked && ptx::kHasBulkCopy;
  static constexpr int kArrivals = kBulk ? kTiles : ptx::kWarpSize;

  // The last three arguments are in shared memory.
  THRUD_DEVICE PageWalk(const AttentionProblem& problem, const Piece& piece, const View& view,
                        BadPages& bad)
      : problem_(problem), piece_(piece), view_(view), bad_(bad) {}

  // Goes to the piece's start. follow() must come next, best after other work.
  THRUD_DEVICE PageEntry restart() {
    copied_ = 0;
    if (ptx::lane_index() == 0) bad_.met[Warpgroup::warp()] = 0;
    __syncwarp();
    return look_up();
  }

  // Must come between a copy and any earlier store to its barrier or its place.
  THRUD_DEVICE static void publish_stores() {
    if constexpr (kBulk) ptx::publish_to_async_proxy();
  }

  // Pages that no row sees may have any id. The view is an argument as it need not be shared yet.
  THRUD_DEVICE void follow(const PageEntry& entry, const View& view) {
    const Cache& cache = problem_.cache;
    const int first = position();
    const bool wanted = (entry.address != nullptr) & (first < view.by_any.end) &
                        (first + kBlockTokens > view.by_any.begin);
    const bool copies = cache.holds_page(entry.page) && wanted;

    // With no branch, all but the last term is worked out while the page id is on its way.
    const auto block_of = [&](const CacheSide& side) {
      const uint8_t* in_first_page = side.block(0, piece_.head, entry.block);
      return copies ? in_first_page + static_cast<uint32_t>(entry.page) * side.page_stride
                    : nullptr;
    };
    keys_ = block_of(cache.keys);
    if constexpr (!Codec::kPacked) values_ = block_of(cache.values);
    if (wanted && !copies) atomicOr(bad_.met + Warpgroup::warp(), 1);
  }

  // Starts the first tile towards L2.
  THRUD_DEVICE void prefetch() const {
    const uint8_t* keys = from_lane(keys_, 0);
    if constexpr (kBulk) {
      ptx::prefetch_bulk(keys, Codec::kBlock.bytes());
    } else if constexpr (!Codec::kPacked) {
      const uint8_t* values = from_lane(values_, 0);
      if (keys == nullptr) return;
      Codec::prefetch(keys, problem_.cache, Part::kKey);
      Codec::prefetch(values, problem_.cache, Part::kValue);
    }
  }

  // Starts the next tiles' keys, or then their values, `tile_pitch` bytes apart. `landed`, if not
  // null, gets kArrivals arrivals once they are there. A block that no row sees, or that is past
  // the piece, is not copied.
  template <Part kPart>
  THRUD_DEVICE void copy(SharedAddress to, int tile_pitch, ptx::PhaseBarrier* landed,
                         bool reads_once) {
    static_assert(kTiles <= 2);
    if constexpr (kTiles == 2) copy_block<kPart>(to, 0, kBulk ? landed : nullptr, reads_once);
    copy_block<kPart>(to + (kTiles - 1) * tile_pitch, kTiles - 1, landed, reads_once);
    if constexpr (kPart == Part::kValue) copied_ += kTiles;
  }

  // The same for the keys and values of one packed tile, with one arrival for both. If kAdjacent,
  // the values' place follows the keys' as it does in the cache. It needs bulk copies.
  template <bool kAdjacent>
  THRUD_DEVICE void copy_both(SharedAddress keys, SharedAddress values, ptx::PhaseBarrier& landed,
                              uint64_t policy) {
    const uint8_t* from = from_lane(keys_, copied_++);
    constexpr BlockLayout kBlock = Codec::kBlock;
    constexpr int kFirst = kAdjacent ? kBlock.bytes() : kBlock.values_at();
    landed.copy_bulk<kFirst, kBlock.bytes() - kFirst>(keys, values, from, policy);
  }

  // Must follow each tile's copies but a piece's first 31.
  THRUD_DEVICE void keep_ahead() {
    rarely_if<Path::kMainLoop>((copied_ & (ptx::kWarpSize - 1)) == 0,
                               [&] { follow(look_up(), view_); });
  }

 private:
  template <Part kPart>
  THRUD_DEVICE void copy_block(SharedAddress to, int tile, ptx::PhaseBarrier* landed,
                               bool reads_once) const {
    constexpr bool kKeys = kPart == Part::kKey;
    const uint64_t policy = ptx::eviction_policy(reads_once);
    const uint8_t* from = from_lane(kKeys || Codec::kPacked ? keys_ : values_, copied_ + tile);
    if constexpr (kBulk) {
      constexpr BlockLayout kBlock = Codec::kBlock;
      constexpr int kBytes = kKeys ? kBlock.values_at() : kBlock.value_bytes;
      const uint8_t* own = kKeys || from == nullptr ? from : from + kBlock.values_at();
      landed->copy_bulk<kBytes, 0>(to, 0, own, policy);
    } else {
      if (from != nullptr) Codec::template copy<kPart>(to, from, problem_.cache, policy);
      if (landed != nullptr) landed->arrive_after_copies();
    }
  }

  // Of the block that this lane looks up.
  [[nodiscard]] THRUD_DEVICE int position() const {
    const int turn = copied_ + ptx::lane_index();
    const int tile = kBackwards ? piece_.tiles.end - 1 - turn : piece_.tiles.begin + turn;
    return tile * kTileTokens + Warpgroup::warp() * kBlockTokens;
  }

  [[nodiscard]] THRUD_DEVICE PageEntry look_up() const {
    if (position() >= lesser(piece_.tiles.end * kTileTokens, piece_.request.length)) return {};
    if (kBackwards && position() < piece_.tiles.begin * kTileTokens) return {};
    const Divisor& page_blocks = problem_.cache.page_blocks;
    const auto block = static_cast<int>(static_cast<uint32_t>(position()) / kBlockTokens);
    const int column = block / page_blocks;
    const int32_t* address =
        problem_.page_table + piece_.request.index * problem_.page_table_stride + column;
    return {address, load_fresh(address), block - column * page_blocks};
  }

  // The lane's number wraps.
  THRUD_DEVICE static const uint8_t* from_lane(const uint8_t* own, int lane) {
    return reinterpret_cast<const uint8_t*>(  // NOLINT(performance-no-int-to-ptr)
        __shfl_sync(ptx::kAllLanes, reinterpret_cast<uintptr_t>(own), lane));
  }

  const AttentionProblem& problem_;
  const Piece& piece_;
  const View& view_;
  BadPages& bad_;
  const uint8_t* keys_ = nullptr;
  const uint8_t* values_ = nullptr;
  int copied_ = 0;  // Tiles.
};

}  // namespace thrud::cuda

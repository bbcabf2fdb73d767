// Walks a piece's pages, copying one warp's 16 tokens of each tile: keys, values, keys, ...
#pragma once

#include "core/tile.h"
#include "cuda/attention/codecs.cuh"
#include "cuda/attention/view.cuh"
#include "cuda/ptx/barrier.cuh"

namespace thrud::cuda {

// What a lane read from the page table.
struct PageEntry {
  const int32_t* address;  // Null if it had nothing to look up.
  int page;

  [[nodiscard]] THRUD_DEVICE int read_again() const {
    return address == nullptr ? page : load_fresh(address);
  }
};

// Which warps met a page id outside the cache. Lives in shared memory.
struct alignas(16) BadPages {
  int met[kBlockWarps];

  [[nodiscard]] THRUD_DEVICE bool any() const { return (met[0] | met[1] | met[2] | met[3]) != 0; }
};

// A lane looks up one tile, so the table costs one load and one division in 32 tiles.
template <class Codec>
class PageWalk {
 public:
  // A packed block is contiguous, so on Hopper one instruction copies it.
  static constexpr bool kBulk = Codec::kPacked && ptx::kHasBulkCopy;
  static constexpr int kArrivals = kBulk ? 1 : ptx::kWarpSize;

  // For a block's first four warps. The last three arguments are in shared memory.
  THRUD_DEVICE PageWalk(const AttentionProblem& problem, const Piece& piece, const View& view,
                        BadPages& bad)
      : problem_(problem), piece_(piece), view_(view), bad_(bad) {}

  // Goes to the piece's start. It takes the view by value, since that need not be shared yet.
  THRUD_DEVICE PageEntry restart(const View& view) {
    copies_ = 0;
    if (ptx::lane_index() == 0) bad_.met[ptx::warp_index()] = 0;
    __syncwarp();
    // The stages may have been used for other things since the last piece's copies.
    if constexpr (kBulk) ptx::publish_to_async_proxy();
    return look_up(view);
  }

  // Starts the first tiles towards L2.
  THRUD_DEVICE void prefetch(int tiles) const {
    if constexpr (kBulk) {
      if (ptx::lane_index() < tiles && keys_ != nullptr)
        ptx::prefetch_bulk(keys_, Codec::kBlock.bytes());
    } else if constexpr (!Codec::kPacked) {
#pragma unroll 1
      for (uint32_t step = 0; step < 2U * tiles; ++step) {
        if (const uint8_t* from = block_of(step)) Codec::prefetch(from, side_of(step));
      }
    }
  }

  // Starts the next copy. `landed`, if not null, gets kArrivals arrivals once it is done. A block
  // that no row sees, or that is past the piece, is not copied.
  THRUD_DEVICE void copy_next(SharedAddress to, ptx::PhaseBarrier* landed, bool reads_once) {
    const auto part = static_cast<Part>(copies_ % 2);
    const uint64_t policy = ptx::eviction_policy(reads_once);
    if constexpr (kBulk) {
      constexpr BlockLayout kBlock = Codec::kBlock;
      const uint8_t* from = block_of(copies_);
      const int bytes = part == Part::kKey ? kBlock.values_at() : kBlock.value_bytes;
      landed->copy_bulk(to, from, from == nullptr ? 0 : bytes, policy);
    } else {
      if (const uint8_t* from = block_of(copies_))
        Codec::copy(to, from, side_of(copies_), part, policy);
      if (landed != nullptr) landed->arrive_after_copies();
    }
    ++copies_;
  }

  // Must follow each copy_next() but a piece's first 63.
  THRUD_DEVICE void keep_ahead() {
    if (__builtin_expect(copies_ % (2 * ptx::kWarpSize) == 0, 0) != 0) look_up(view_);
  }

 private:
  // Pages that no row sees may have any id.
  THRUD_DEVICE PageEntry look_up(const View& view) {
    const Cache& cache = problem_.cache;
    const int tile = piece_.tiles.begin + static_cast<int>(copies_ / 2) + ptx::lane_index();
    const int position = tile * kTileTokens + ptx::warp_index() * kBlockTokens;
    keys_ = values_ = nullptr;
    if (tile >= piece_.tiles.end || position >= view.by_any.end ||
        position + kBlockTokens <= view.by_any.begin) {
      return {};
    }
    const uint32_t column = static_cast<uint32_t>(position) / cache.page_size;
    const auto block = static_cast<int>((position - column * cache.page_size) / kBlockTokens);
    const int32_t* address =
        problem_.page_table + piece_.request.index * problem_.page_table_stride + column;
    const int page = load_fresh(address);
    if (cache.holds_page(page)) {
      keys_ = cache.keys.block(page, piece_.head, block);
      if constexpr (!Codec::kPacked) values_ = cache.values.block(page, piece_.head, block);
    } else {
      atomicOr(bad_.met + ptx::warp_index(), 1);
    }
    return {address, page};
  }

  [[nodiscard]] THRUD_DEVICE const CacheSide& side_of(uint32_t step) const {
    return step % 2 == 0 ? problem_.cache.keys : problem_.cache.values;
  }

  [[nodiscard]] THRUD_DEVICE const uint8_t* block_of(uint32_t step) const {
    const uint8_t* own = keys_;
    if constexpr (Codec::kPacked) {
      if (step % 2 == 1 && own != nullptr) own += Codec::kBlock.values_at();
    } else if (step % 2 == 1) {
      own = values_;
    }
    return reinterpret_cast<const uint8_t*>(  // NOLINT(performance-no-int-to-ptr)
        __shfl_sync(ptx::kAllLanes, reinterpret_cast<uintptr_t>(own), static_cast<int>(step / 2)));
  }

  const AttentionProblem& problem_;
  const Piece& piece_;
  const View& view_;
  BadPages& bad_;
  const uint8_t* keys_ = nullptr;
  const uint8_t* values_ = nullptr;
  uint32_t copies_ = 0;
};

}  // namespace thrud::cuda

// Finds, in the page table, the block that one warp copies from each tile of a piece.
#pragma once

#include "core/decode.h"
#include "core/tile.h"
#include "cuda/attention/view.cuh"
#include "cuda/ptx/memory.cuh"

namespace thrud::cuda {

// A lane looks up one tile, so the table costs one load and one division in 32 tiles.
template <bool kPacked>
class PageWalk {
 public:
  // Looks up tiles [first_tile, first_tile + 32). Pages outside `seen` may have any id.
  THRUD_DEVICE void look_up(const AttentionProblem& problem, const Piece& piece, Range seen,
                            int first_tile) {
    const Cache& cache = problem.cache;
    const int tile = first_tile + ptx::lane_index();
    const int position = tile * kTileTokens + ptx::warp_index() % kBlockWarps * kBlockTokens;
    keys_ = values_ = nullptr;
    if (tile >= piece.tiles.end || position >= seen.end || position + kBlockTokens <= seen.begin) {
      return;
    }
    const int entry = position / cache.page_size;
    const int block = (position - entry * cache.page_size) / kBlockTokens;
    const int page =
        load_fresh(problem.page_table + piece.request.index * problem.page_table_stride + entry);
    if (!cache.holds_page(page)) {
      met_bad_page_ = true;
      return;
    }
    keys_ = cache.keys.block(page, piece.head, block);
    if constexpr (!kPacked) values_ = cache.values.block(page, piece.head, block);
  }

  // The block of the `index`th tile looked up, or null if there is nothing to copy.
  [[nodiscard]] THRUD_DEVICE const uint8_t* block(const Cache& cache, int index, Part part) const {
    const uint8_t* own = kPacked || part == Part::kKey ? keys_ : values_;
    const auto* found = reinterpret_cast<const uint8_t*>(  // NOLINT(performance-no-int-to-ptr)
        __shfl_sync(ptx::kAllLanes, reinterpret_cast<uintptr_t>(own), index));
    if (!kPacked || part == Part::kKey || found == nullptr) return found;
    return found + (cache.values.data - cache.keys.data);
  }

  [[nodiscard]] THRUD_DEVICE bool met_bad_page() const { return met_bad_page_; }

 private:
  const uint8_t* keys_ = nullptr;
  const uint8_t* values_ = nullptr;
  bool met_bad_page_ = false;
};

// Starts a piece's first tiles and its calibration towards L2. Safe on a guessed piece.
template <class Codec>
THRUD_DEVICE void prefetch_piece(const AttentionProblem& problem, const Piece& piece, int tiles) {
  const Cache& cache = problem.cache;
  PageWalk<Codec::kPacked> pages;
  pages.look_up(problem, piece, {0, piece.request.length}, piece.tiles.begin);
#pragma unroll 1
  for (int step = 0; step < 2 * tiles; ++step) {
    const auto part = static_cast<Part>(step % 2);
    const uint8_t* block = pages.block(cache, step / 2, part);
    if (block != nullptr) Codec::prefetch(block, part == Part::kKey ? cache.keys : cache.values);
  }
  if constexpr (Codec::kPacked) {
    const float* array = ptx::warp_index() == 0 ? cache.key_gain : cache.key_offset;
    const int channel = ptx::lane_index() * 32;
    if (ptx::warp_index() < 2 && array != nullptr && channel < cache.head_dim) {
      ptx::prefetch_line(array + (piece.head * cache.head_dim + channel));
    }
  }
}

}  // namespace thrud::cuda

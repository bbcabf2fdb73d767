// Where 64 positions of a request lie in the cache, and which of them a row sees.
#pragma once

#include "cpu/vector/types.h"

namespace thrud::cpu::THRUD_SET {

inline constexpr int kTileBlocks = kTileTokens / kBlockTokens;
inline constexpr uint64_t kWholeTile = ~uint64_t{0};

using Blocks = Several<const uint8_t*, kTileBlocks>;

struct Tile {
  Blocks keys;
  Blocks values;
};

// The page table means nothing outside `reached`, which is not empty. So a block that lies there
// stands in for the nearest one inside, and the masks hide it.
inline Tile locate_tile(const AttentionProblem& problem, const Piece& piece, Range reached,
                        int index) {
  const Cache& cache = problem.cache;
  const int32_t* pages = problem.page_table + piece.request.index * problem.page_table_stride;
  Tile tile{};
  for (int block = 0; block < kTileBlocks; ++block) {
    const int position =
        clamped(index * kTileTokens + block * kBlockTokens, reached.begin, reached.end - 1);
    const int page_index = position / kBlockTokens / cache.page_blocks;
    const int block_in_page = position / kBlockTokens - page_index * cache.page_blocks;
    const int page = pages[page_index];
    tile.keys.at[block] = cache.keys.block(page, piece.head, block_in_page);
    tile.values.at[block] = cache.values.block(page, piece.head, block_in_page);
  }
  return tile;
}

// Bit i says whether visible.contains(start + i).
inline uint64_t tile_mask(const Visible& visible, int start, int step_start) {
  const auto first = [](int count) {
    return count >= kTileTokens ? kWholeTile : (uint64_t{1} << greater(count, 0)) - 1;
  };
  const uint64_t in_range = first(visible.end - start) & ~first(visible.begin - start);
  const int step = step_start - start;
  if (step <= -kMaxTreeTokens || step >= kTileTokens) return in_range;
  return in_range & ~(step >= 0 ? visible.hidden << step : visible.hidden >> -step);
}

}  // namespace thrud::cpu::THRUD_SET

// The resources that a CUDA attention block takes, which the planner and the kernel must agree on.
#pragma once

#include "core/schedule.h"

namespace thrud {

inline constexpr int kBlockWarps = kTileTokens / kBlockTokens;
inline constexpr int kBlockThreads = 32 * kBlockWarps;
inline constexpr int kRowTiles[] = {8, 16, 32, 48, 64};
inline constexpr int kMinStages = 2;
inline constexpr int kMaxStages = 12;

// On Hopper, wgmma serves row tiles from here up. mma.sync has the registers for those up to 48.
inline constexpr int kNarrowestWgmmaTile = 16;
inline constexpr int kWidestMmaSyncTile = 48;

// A row of partials is its float32 output and, in a second array, its denominator as two floats.
THRUD_SHARED constexpr int partial_row_bytes(int head_dim) { return head_dim * 4 + 8; }

struct TileShape {
  Format format;
  int head_dim;
  int rows;

  // A stage holds a tile's keys or its values, so that two fit in 99 KB at any width.
  [[nodiscard]] THRUD_SHARED constexpr int block_pitch() const {
    const BlockLayout block = block_layout(format, head_dim);
    return ceil_div(greater(block.values_at(), block.value_bytes), 128) * 128;
  }
  [[nodiscard]] THRUD_SHARED constexpr int stage_bytes() const {
    return kBlockWarps * block_pitch();
  }
  [[nodiscard]] THRUD_SHARED constexpr int query_bytes() const { return rows * head_dim * 2; }
  [[nodiscard]] THRUD_SHARED constexpr int weight_bytes() const { return rows * kTileTokens * 2; }

  // Finished rows pass through the same memory as floats, padded against bank conflicts.
  [[nodiscard]] THRUD_SHARED constexpr int output_pitch() const { return head_dim + 4; }

  [[nodiscard]] THRUD_SHARED constexpr int dynamic_bytes(int stages) const {
    return greater(query_bytes() + weight_bytes() + stages * stage_bytes(),
                   rows * output_pitch() * 4);
  }
  [[nodiscard]] THRUD_SHARED constexpr int static_bytes() const {
    return ceil_div(84 * rows + 768, 1024) * 1024;
  }

  // Blocks that a multiprocessor's registers hold: 128, 168 or 255 for each thread.
  [[nodiscard]] THRUD_SHARED constexpr int most_blocks() const {
    const int live = rows * head_dim / kBlockThreads + rows;
    if (live <= 64) return 4;
    return live <= 96 ? 3 : 2;
  }
};

// The workspace begins with a Piece for each worker, which tells the merge what to do.
THRUD_SHARED constexpr int64_t piece_list_bytes(int workers) {
  return ceil_div<int64_t>(workers * int64_t{sizeof(Piece)}, 256) * 256;
}

struct TileLaunch {
  Schedule schedule;
  int32_t stages;
  int32_t shared_bytes;
  int32_t prefetched_tiles;  // Into L2, while the previous kernel is still running.
  bool reads_once;           // No other row tile is expected to want the same keys and values.
  bool clears_unowned_rows;  // One launch of a call does.
};

}  // namespace thrud

// The resources that a warpgroup of the CUDA tile kernel takes, which the planner and the kernel
// must agree on.
#pragma once

#include "core/schedule.h"
#include "plan/instances.h"

namespace thrud {

inline constexpr int kTileBlocks = kTileTokens / kBlockTokens;
inline constexpr int kWarpgroupThreads = 32 * kTileBlocks;  // A warp for each block of a tile.
inline constexpr int kMostWarpgroups = 4;
inline constexpr int kRowTiles[] = {8, 16, 24, 32, 40, 48, 64};
inline constexpr int kMinStages = 2;
inline constexpr int kMaxStages = 8;

// On Hopper, wgmma serves row tiles from here up. mma.sync has the registers for those up to 48.
inline constexpr int kNarrowestWgmmaTile = 16;
inline constexpr int kWidestMmaSyncTile = 48;

inline constexpr int kQueryPadding = 16;  // Bytes after each 8 channels of all the rows.

struct TileShape {
  Instance instance;
  int rows;

  [[nodiscard]] THRUD_SHARED constexpr bool is_compiled() const {
    return !instance.general() || rows == 8 || rows == 16 || rows == 32;
  }

  [[nodiscard]] THRUD_SHARED constexpr BlockLayout block() const {
    return block_layout(instance.format, instance.head);
  }

  // A stage holds a tile's keys or its values, so that two fit in 99 KB up to a width of 256.
  [[nodiscard]] THRUD_SHARED constexpr int block_pitch() const {
    return ceil_div(greater(block().values_at(), block().value_bytes), 128) * 128;
  }
  [[nodiscard]] THRUD_SHARED constexpr int stage_bytes() const {
    return kTileBlocks * block_pitch();
  }
  [[nodiscard]] THRUD_SHARED constexpr int query_bytes() const {
    return ceil_div(instance.head.key_dim / 8 * (rows * 16 + kQueryPadding), 128) * 128;
  }
  [[nodiscard]] THRUD_SHARED constexpr int weight_bytes() const { return rows * kTileTokens * 2; }

  // Finished rows pass through the same memory as floats, padded against bank conflicts.
  [[nodiscard]] THRUD_SHARED constexpr int output_pitch() const {
    return instance.output_dim() + 4;
  }

  // A warpgroup's memory holds its tables, q, and then the weights and stages or the output.
  [[nodiscard]] THRUD_SHARED constexpr int table_bytes() const {
    const int bias_bytes = instance.general() ? 8 : 0;
    return ceil_div((84 + bias_bytes) * rows + 640, 128) * 128;
  }
  [[nodiscard]] THRUD_SHARED constexpr int bytes(int stages) const {
    return table_bytes() + query_bytes() +
           greater(weight_bytes() + stages * stage_bytes(), rows * output_pitch() * 4);
  }

  // Warpgroups that a multiprocessor's registers hold: 128, 168 or 255 for each thread.
  [[nodiscard]] THRUD_SHARED constexpr int most_warpgroups() const {
    const int outputs = rows * instance.output_dim() / kWarpgroupThreads;
    const bool few = outputs + rows <= (format_info(instance.format).sixteen_bit() ? 40 : 64);
    if (few && instance.head.key_dim < kMaxHeadDim) return kMostWarpgroups;
    return outputs <= 48 ? 3 : 2;
  }
};

// A part of the merge of an item's partials.
struct alignas(16) MergeJob {
  Piece item;
  Range units;  // Of 16 channels, counted through all its rows.
};

inline constexpr int kMergeUnitChannels = 16;

THRUD_SHARED MergeJob merge_job(const Piece& item, int output_dim, int share, int shares) {
  const int units = item.rows * (output_dim / kMergeUnitChannels);
  const auto each = static_cast<int>(ceil_div<uint32_t>(units, shares));
  return {item, {share * each, lesser((share + 1) * each, units)}};
}

struct TileLaunch {
  Schedule schedule;
  int32_t stages;  // An even number.
  int32_t warpgroup_bytes;
  int32_t shared_bytes;      // Of a block, which has schedule.largest_team warpgroups.
  int32_t prefetched_tiles;  // Into L2, while the previous kernel is still running.
  bool reads_once;           // No other row tile is expected to want the same keys and values.
  bool clears_unowned_rows;  // One launch of a call does.
};

}  // namespace thrud

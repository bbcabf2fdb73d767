// The resources that a warpgroup of the CUDA tile kernel takes, which the planner and the kernel
// must agree on.
#pragma once

#include "plan/even_split.h"
#include "plan/instances.h"

namespace thrud {

inline constexpr int kTileBlocks = kTileTokens / kBlockTokens;
inline constexpr int kWarpgroupThreads = 32 * kTileBlocks;  // A warp for each block of a tile.
inline constexpr int kMostWarpgroups = 4;
inline constexpr int kRowTiles[] = {8, 16, 24, 32, 40, 48, 64};
inline constexpr int kMostTilesInFlight = 4;  // Of a warpgroup.

// On Hopper, wgmma serves row tiles from here up. mma.sync has the registers for those up to 48.
inline constexpr int kNarrowestWgmmaTile = 16;
inline constexpr int kWidestMmaSyncTile = 48;

inline constexpr int kQueryPadding = 16;  // Bytes after each 8 channels of all the rows.

// Whether the code for an architecture reads packed tiles through a ring: see TileShape. That takes
// bulk copies, and more than the 99 KB that sm_120 has for a block.
THRUD_SHARED constexpr bool has_rings(int capability) {
  return capability >= 90 && capability < 120;
}

struct TileShape {
  Instance instance;
  int rows;
  bool rings = false;  // See has_rings().

  [[nodiscard]] THRUD_SHARED constexpr bool is_compiled() const {
    return instance.complete() || rows == 8 || rows == 16 || rows == 32;
  }

  [[nodiscard]] THRUD_SHARED constexpr BlockLayout block() const {
    return block_layout(instance.format, instance.head);
  }

  // A ring takes tiles whole, and needs one barrier for each. That takes more memory than plain
  // formats leave, and without it keys and values take turns in stages.
  [[nodiscard]] THRUD_SHARED constexpr bool has_ring() const {
    return rings && format_info(instance.format).packed;
  }

  // The ring holds the values of one more tile than are in flight. Small blocks keep their keys
  // beside them, which makes one copy of two.
  [[nodiscard]] THRUD_SHARED constexpr bool keeps_blocks_whole() const {
    return block().bytes() <= 4096;
  }

  // Of a block in a stage.
  [[nodiscard]] THRUD_SHARED constexpr int block_pitch() const {
    return ceil_div(greater(block().values_at(), block().value_bytes), 128) * 128;
  }

  [[nodiscard]] THRUD_SHARED constexpr int stream_bytes(int tiles_in_flight) const {
    if (!has_ring()) return 2 * tiles_in_flight * kTileBlocks * block_pitch();
    const int spare = keeps_blocks_whole() ? block().bytes() : block().value_bytes;
    return kTileBlocks * (tiles_in_flight * block().bytes() + spare);
  }

  [[nodiscard]] THRUD_SHARED constexpr int table_bytes() const {
    const int bias_bytes = instance.general() ? 8 : 0;
    return ceil_div((60 + bias_bytes) * rows + 640, 128) * 128;
  }
  [[nodiscard]] THRUD_SHARED constexpr int query_bytes() const {
    return ceil_div(instance.head.key_dim / 8 * (rows * 16 + kQueryPadding), 128) * 128;
  }

  // Of one tile. With a ring, one warp may write the next tile's while another reads these.
  [[nodiscard]] THRUD_SHARED constexpr int weight_bytes() const { return rows * kTileTokens * 2; }

  // Finished rows take the stream's place, in fp16 and padded against bank conflicts.
  [[nodiscard]] THRUD_SHARED constexpr int result_pitch() const {
    return 2 * instance.output_dim() + 16;
  }

  // A warpgroup's memory holds its tables, q, the weights and the stream.
  [[nodiscard]] THRUD_SHARED constexpr int weights_at() const {
    return table_bytes() + query_bytes();
  }
  [[nodiscard]] THRUD_SHARED constexpr int stream_at() const {
    return weights_at() + (has_ring() ? 2 : 1) * weight_bytes();
  }
  [[nodiscard]] THRUD_SHARED constexpr int bytes(int tiles_in_flight) const {
    return stream_at() +
           ceil_div(greater(stream_bytes(tiles_in_flight), rows * result_pitch()), 128) * 128;
  }

  // Warpgroups that a multiprocessor's registers hold: 128, 168 or 255 for each thread.
  [[nodiscard]] THRUD_SHARED constexpr int most_warpgroups() const {
    const int outputs = rows * instance.output_dim() / kWarpgroupThreads;
    const bool sixteen_bit = format_info(instance.format).sixteen_bit();
    const int room = sixteen_bit ? 40 : instance.general() ? 56 : 64;
    if (outputs + rows <= room && instance.head.key_dim < kMaxHeadDim) return kMostWarpgroups;
    if (sixteen_bit && outputs == 48 && rows == 48) return 2;  // Three would spill on sm_100.
    return outputs <= 48 ? 3 : 2;
  }

  // Of each thread.
  [[nodiscard]] THRUD_SHARED constexpr int registers() const {
    return 512 / most_warpgroups() / 8 * 8;
  }
};

// A part of the merge of an item's partials.
struct alignas(16) MergeJob {
  Piece item;
  Range units;  // Of kMergeUnitChannels, counted through all its rows.
};

inline constexpr int kMergeUnitChannels = 32;

THRUD_SHARED MergeJob merge_job(const Piece& item, int output_dim, int share, int shares) {
  const int units = item.rows * (output_dim / kMergeUnitChannels);
  const auto each = static_cast<int>(ceil_div<uint32_t>(units, shares));
  return {item, {share * each, lesser((share + 1) * each, units)}};
}

// The members of a team whose run begins inside an item merge a share of it each. An item in n
// pieces has n - 1 such teams, so a team's shares come to two pieces' worth at most.
THRUD_SHARED MergeJob merge_share(const Piece& first, int output_dim, int team, int member) {
  if (first.index == 0) return {};
  return merge_job(first, output_dim, (first.index - 1) * team + member, (first.count - 1) * team);
}

struct TileLaunch {
  Schedule schedule;
  EvenSplit split;  // Made at the launch, like the schedule's unit of cost.
  int32_t tiles_in_flight;
  int32_t warpgroup_bytes;
  int32_t shared_bytes;      // Of a block, which has schedule.largest_team warpgroups.
  bool reads_once;           // No other row tile is expected to want the same keys and values.
  bool clears_unowned_rows;  // One launch of a call does.

  // The merge kernel works out an even split itself, which pays if it is small or starts early.
  bool merge_finds_jobs;
  int32_t merge_threads;
  int32_t merge_blocks;  // For each job, or in a batch-invariant call for each item.

  // A full team leaves one between its members.
  [[nodiscard]] THRUD_SHARED int merge_jobs() const {
    return teams_in(schedule.workers, schedule.full_teams ? schedule.largest_team : 1);
  }

  // If so, it is of the long-chunk kernel, and only schedule.min_rows counts.
  [[nodiscard]] THRUD_SHARED bool has_block_for_each_item() const { return schedule.workers == 0; }
};

}  // namespace thrud

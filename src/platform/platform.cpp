#include "platform/platform.h"

#include <algorithm>
#include <array>

namespace thrud::platform {
namespace {

constexpr int kKiB = 1024;

// The driver keeps this much of a multiprocessor's shared memory for each block.
constexpr int kReservedPerBlock = kKiB;

constexpr Tuning kTuned{
    .resident_bytes = 160 * kKiB, .fewest_stages = 3, .lead = 2, .sparse_run = 4};

// clang-format off
constexpr std::array kPlatforms{
    //       name      capability  a block     a multiprocessor  widest tile
    Platform{"a100",   80,         163 * kKiB, 164 * kKiB,       48, kTuned},
    Platform{"rtx30",  86,         99 * kKiB,  100 * kKiB,       48, kTuned},
    Platform{"orin",   87,         163 * kKiB, 164 * kKiB,       48, kTuned},
    Platform{"ada",    89,         99 * kKiB,  100 * kKiB,       48, kTuned},
    Platform{"hopper", 90,         227 * kKiB, 228 * kKiB,       64, kTuned},
    Platform{"b200",   100,        227 * kKiB, 228 * kKiB,       48, kTuned},
    Platform{"b300",   103,        227 * kKiB, 228 * kKiB,       48, kTuned},
    Platform{"thor",   110,        227 * kKiB, 228 * kKiB,       48, kTuned},
    Platform{"rtx50",  120,        99 * kKiB,  100 * kKiB,       48, kTuned},
    Platform{"spark",  121,        99 * kKiB,  100 * kKiB,       48, kTuned},
};
// clang-format on

int stages_that_fit(const Platform& platform, const TileShape& tile, int blocks) {
  const int room =
      std::min(platform.shared_per_block, platform.shared_per_sm / blocks - kReservedPerBlock) -
      tile.static_bytes();
  int stages = kMaxStages;
  while (stages > 0 && tile.dynamic_bytes(stages) > room) --stages;
  return stages;
}

}  // namespace

std::span<const Platform> known() { return kPlatforms; }

const Platform* find(std::string_view name) {
  const auto* row = std::find_if(kPlatforms.begin(), kPlatforms.end(),
                                 [&](const Platform& platform) { return platform.name == name; });
  return row == kPlatforms.end() ? nullptr : row;
}

Platform for_device(int capability, int shared_per_block, int shared_per_sm) {
  for (const Platform& platform : kPlatforms) {
    if (platform.capability == capability) return platform;
  }
  return {"unlisted", capability, shared_per_block, shared_per_sm, kWidestMmaSyncTile, kTuned};
}

Occupancy occupancy(const Platform& platform, const TileShape& tile) {
  const Tuning& tuning = platform.tuning;
  for (int blocks = tile.most_blocks(); blocks > 0; --blocks) {
    const int fitting = stages_that_fit(platform, tile, blocks);
    if (fitting < (blocks == 1 ? kMinStages : tuning.fewest_stages)) continue;
    const int wanted = tuning.resident_bytes / (blocks * tile.stage_bytes());
    return {blocks, std::min(fitting, std::max(wanted, tuning.fewest_stages))};
  }
  return {0, 0};
}

int shared_bytes(const Platform& platform, const TileShape& tile, const Occupancy& occupancy) {
  const int too_much_for_more = platform.shared_per_sm / (occupancy.blocks_per_sm + 1);
  return std::max(tile.dynamic_bytes(occupancy.stages), too_much_for_more - tile.static_bytes());
}

}  // namespace thrud::platform

#include "platform/platform.h"

#include <algorithm>
#include <array>

namespace thrud::platform {
namespace {

constexpr int kKiB = 1024;

constexpr Tuning kTuned{.resident_bytes = 104 * kKiB, .fewest_stages = 4, .lead = 2};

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

int stages_that_fit(const Platform& platform, const TileShape& tile, int warpgroups) {
  int stages = kMaxStages;
  while (stages > 0 && warpgroups * tile.bytes(stages) > platform.shared_per_block) stages -= 2;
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
  for (int warpgroups = std::min(tile.most_warpgroups(), 2); warpgroups > 0; --warpgroups) {
    const int fitting = stages_that_fit(platform, tile, warpgroups);
    if (fitting < (warpgroups == 1 ? kMinStages : tuning.fewest_stages)) continue;
    const int wanted = tuning.resident_bytes / (warpgroups * tile.stage_bytes()) / 2 * 2;
    return {warpgroups, std::min(fitting, std::max(wanted, tuning.fewest_stages))};
  }
  return {0, 0};
}

int shared_bytes(const Platform& platform, const TileShape& tile, const Occupancy& occupancy) {
  const int half = std::min(platform.shared_per_sm / 2, platform.shared_per_block);
  return std::max(occupancy.warpgroups * tile.bytes(occupancy.stages), half);
}

}  // namespace thrud::platform

#include "plan/platform.h"

#include <algorithm>
#include <array>

namespace thrud::platform {
namespace {

constexpr int kKiB = 1024;

constexpr Tuning kTuned{.bytes_in_flight = 48 * kKiB,
                        .overhead_rows = 24,
                        .bytes_for_two = 320,
                        .lead = 4,
                        .rows_per_lead = 24,
                        .chunk_rows_per_sm = 90};

// A board has so few multiprocessors that they limit it, so it takes all the warpgroups that fit.
constexpr Tuning kBoard = [] {
  Tuning tuning = kTuned;
  tuning.bytes_for_two = 1024 * kKiB;
  return tuning;
}();

using enum Backend;

// Thor has two rows: CUDA 12 calls it sm_101, and CUDA 13 sm_110.
// clang-format off
constexpr std::array kPlatforms{
    //       name      capability  a block     a multiprocessor  back end
    Platform{"a100",   80,         163 * kKiB, 164 * kKiB,       kMmaSync, kTuned},
    Platform{"rtx30",  86,         99 * kKiB,  100 * kKiB,       kMmaSync, kTuned},
    Platform{"orin",   87,         163 * kKiB, 164 * kKiB,       kMmaSync, kBoard},
    Platform{"ada",    89,         99 * kKiB,  100 * kKiB,       kMmaSync, kTuned},
    Platform{"hopper", 90,         227 * kKiB, 228 * kKiB,       kWgmma,   kTuned},
    Platform{"b200",   100,        227 * kKiB, 228 * kKiB,       kMmaSync, kTuned},
    Platform{"thor",   101,        227 * kKiB, 228 * kKiB,       kMmaSync, kBoard},
    Platform{"b300",   103,        227 * kKiB, 228 * kKiB,       kMmaSync, kTuned},
    Platform{"thor",   110,        227 * kKiB, 228 * kKiB,       kMmaSync, kBoard},
    Platform{"rtx50",  120,        99 * kKiB,  100 * kKiB,       kMmaSync, kTuned},
    Platform{"spark",  121,        99 * kKiB,  100 * kKiB,       kMmaSync, kBoard},
};
// clang-format on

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
  return {"unlisted", capability, shared_per_block, shared_per_sm, kMmaSync, kTuned};
}

Occupancy occupancy(const Platform& platform, const TileShape& tile, bool batch_invariant) {
  const Tuning& tuning = platform.tuning;
  const int tile_bytes = kTileBlocks * tile.block().bytes();
  const int rows = tile.rows + tuning.overhead_rows;
  const bool two_will_do = tile_bytes >= tuning.bytes_for_two * rows;
  const int fitting = platform.shared_per_block / tile.bytes(kMinStages);
  const int warpgroups =
      std::min(two_will_do && !batch_invariant ? 2 : tile.most_warpgroups(), fitting);
  if (warpgroups == 0) return {0, 0};

  const int tiles = ceil_div(tuning.bytes_in_flight, warpgroups * tile_bytes);
  int stages = std::clamp(2 * tiles, kMinStages, kMaxStages);
  while (warpgroups * tile.bytes(stages) > platform.shared_per_block) stages -= 2;
  return {warpgroups, stages};
}

int shared_bytes(const Platform& platform, const TileShape& tile, const Occupancy& occupancy) {
  return std::max(occupancy.warpgroups * tile.bytes(occupancy.stages), platform.excluding_bytes());
}

}  // namespace thrud::platform

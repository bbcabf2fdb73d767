#include "plan/platform.h"

#include <algorithm>
#include <array>

namespace thrud::platform {
namespace {

constexpr int kKiB = 1024;

constexpr Tuning kTuned{.bytes_in_flight = 48 * kKiB,
                        .overhead_rows = 24,
                        .bytes_for_two = 400,
                        .bytes_for_two_alone = 280,
                        .bytes_for_three = 210,
                        .lead = 4,
                        .rows_per_lead = 24,
                        .chunk_rows_per_sm = 90,
                        .packed_chunk_rows = 97,
                        .plain_chunk_rows = 65,
                        .sms_per_cut_chunk = 3};

// A board has so few multiprocessors that they limit it, so it takes all the warpgroups that fit.
constexpr Tuning kBoard = [] {
  Tuning tuning = kTuned;
  tuning.bytes_for_two = tuning.bytes_for_two_alone = tuning.bytes_for_three = 1024 * kKiB;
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

int wanted_warpgroups(const Tuning& tuning, const TileShape& tile, Crowd crowd) {
  // More fill the gaps between pieces.
  if (crowd == Crowd::kManyForEachSm) return kMostWarpgroups;
  const int bytes = kTileBlocks * tile.block().bytes() / (tile.rows + tuning.overhead_rows);
  const bool alone = crowd == Crowd::kOneRequest;
  if (bytes >= (alone ? tuning.bytes_for_two_alone : tuning.bytes_for_two)) return 2;

  // Three cannot share out two pieces.
  return bytes >= tuning.bytes_for_three && crowd != Crowd::kTwoForEachSm ? 3 : kMostWarpgroups;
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
  return {"unlisted", capability, shared_per_block, shared_per_sm, kMmaSync, kTuned};
}

Occupancy occupancy(const Platform& platform, const TileShape& tile, Crowd crowd) {
  const Tuning& tuning = platform.tuning;
  const int tile_bytes = kTileBlocks * tile.block().bytes();
  const int fitting = platform.shared_per_block / tile.bytes(1);
  const int warpgroups =
      std::min({wanted_warpgroups(tuning, tile, crowd), tile.most_warpgroups(), fitting});
  if (warpgroups == 0) return {0, 0};

  // A ring asks for a tile halfway through another, so one alone would often be late.
  const int wanted = ceil_div(tuning.bytes_in_flight, warpgroups * tile_bytes);
  int tiles = std::clamp(wanted, tile.has_ring() ? 2 : 1, kMostTilesInFlight);
  while (warpgroups * tile.bytes(tiles) > platform.shared_per_block) --tiles;
  return {warpgroups, tiles};
}

int shared_bytes(const Platform& platform, const TileShape& tile, const Occupancy& occupancy) {
  return std::max(occupancy.warpgroups * tile.bytes(occupancy.tiles_in_flight),
                  platform.excluding_bytes());
}

}  // namespace thrud::platform

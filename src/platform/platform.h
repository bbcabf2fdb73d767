// What Thrud knows about each GPU, and the tile settings that follow from it.
#pragma once

#include <span>
#include <string_view>

#include "core/tile.h"

namespace thrud::platform {

// Measured on an H100 (docs/kernels.md). Other GPUs scale from it by their shared memory.
struct Tuning {
  int resident_bytes;  // Of stages, on each multiprocessor. More only lengthens the queues.
  int fewest_stages;   // A warpgroup is given up before it goes below this.
  Cost lead;           // See Schedule.
};

struct Platform {
  std::string_view name;
  int capability;  // 90 for 9.0.
  int shared_per_block;
  int shared_per_sm;
  int widest_tile;
  Tuning tuning;
};

std::span<const Platform> known();

// Null for an unknown name.
const Platform* find(std::string_view name);

// The listed row for this capability, or one derived from the device's own limits.
Platform for_device(int capability, int shared_per_block, int shared_per_sm);

// Of the one block on each multiprocessor.
struct Occupancy {
  int warpgroups;  // 0 if the tile does not fit.
  int stages;      // Of each.
};

Occupancy occupancy(const Platform& platform, const TileShape& tile);

// What the block needs, and enough that a second cannot fit. Blocks that start early go wherever
// there is room, and would otherwise crowd some multiprocessors and leave others idle.
int shared_bytes(const Platform& platform, const TileShape& tile, const Occupancy& occupancy);

}  // namespace thrud::platform

// What Thrud knows about each GPU, and the tile settings that follow from it.
#pragma once

#include <span>
#include <string_view>

#include "core/tile.h"

namespace thrud::platform {

// Measured on an H100 (docs/kernels.md). Other GPUs scale from it by their shared memory.
struct Tuning {
  int resident_bytes;  // Of stages, on each multiprocessor. More only lengthens the queues.
  int fewest_stages;   // A block is given up before it goes below this.
  int lead;            // See Schedule.
  int sparse_run;      // For each 16 rows of the tile.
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

struct Occupancy {
  int blocks_per_sm;  // 0 if the tile does not fit.
  int stages;
};

// The dynamic shared memory to ask for: what the tile needs, and enough that one more block cannot
// fit. Blocks that start early go wherever there is room, and would otherwise crowd some
// multiprocessors and leave others idle.
int shared_bytes(const Platform& platform, const TileShape& tile, const Occupancy& occupancy);

Occupancy occupancy(const Platform& platform, const TileShape& tile);

}  // namespace thrud::platform

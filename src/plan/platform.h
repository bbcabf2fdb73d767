// What Thrud knows about each GPU, and the tile settings that follow from it.
#pragma once

#include <span>
#include <string_view>

#include "plan/tile.h"

namespace thrud::platform {

// Measured on an H100, whole or held to a board's multiprocessors (docs/kernels.md).
struct Tuning {
  // Each multiprocessor has at least this much on its way from memory, in whole tiles. More only
  // lengthens the queues in which q and the merge wait.
  int bytes_in_flight;

  // A tile takes as long to work through as if it had this many more rows: unpacking and barriers.
  int overhead_rows;

  // So many warpgroups keep up with memory if a tile has this many bytes for each of all those
  // rows. Others get as many as fit. One request makes do with two sooner, since it is often short.
  int bytes_for_two;
  int bytes_for_two_alone;
  int bytes_for_three;

  int lead;           // Of the narrowest tile: see core/schedule.h.
  int rows_per_lead;  // Each this many rows of a tile add one to it.

  // A request's context is not split if its rows alone fill most of the GPU: this many for each
  // multiprocessor.
  int chunk_rows_per_sm;

  // Requests of 128 rows or fewer take the long-chunk kernel from this many, if there is an item
  // for each sms_per_cut_chunk multiprocessors.
  int packed_chunk_rows;
  int plain_chunk_rows;
  int sms_per_cut_chunk;
};

// The matrix instruction of a GPU's widest kernels.
enum class Backend : int32_t { kMmaSync, kWgmma };

constexpr const char* backend_name(Backend backend) {
  return backend == Backend::kWgmma ? "wgmma" : "mma.sync";
}

struct Platform {
  std::string_view name;
  int capability;  // 90 for 9.0.
  int shared_per_block;
  int shared_per_sm;
  Backend backend;
  Tuning tuning;

  // A block that takes this much shared memory leaves no room for a second. Blocks that start early
  // go wherever there is room, and would otherwise crowd some multiprocessors and leave others
  // idle.
  [[nodiscard]] constexpr int excluding_bytes() const {
    return lesser(shared_per_sm / 2, shared_per_block);
  }
};

std::span<const Platform> known();

// The first row with this name, or null.
const Platform* find(std::string_view name);

// The listed row for this capability, or one derived from the device's own limits.
Platform for_device(int capability, int shared_per_block, int shared_per_sm);

// Of the one block on each multiprocessor.
struct Occupancy {
  int warpgroups;       // 0 if the tile does not fit.
  int tiles_in_flight;  // Of each.
};

// How many pieces a call has at least.
enum class Crowd : int32_t { kOneRequest, kBatch, kTwoForEachSm, kManyForEachSm };

Occupancy occupancy(const Platform& platform, const TileShape& tile, Crowd crowd);

// What the block needs, and at least Platform::excluding_bytes().
int shared_bytes(const Platform& platform, const TileShape& tile, const Occupancy& occupancy);

}  // namespace thrud::platform

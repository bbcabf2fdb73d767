// Which CUDA kernels serve a call. The host knows shapes and a hint, but no length, so a step that
// may be mixed gets several launches, and each picks its requests on the device by their rows.
#pragma once

#include <array>

#include "plan/chunk_schedule.h"
#include "plan/platform.h"
#include "plan/tile.h"

namespace thrud {

struct Gpu {
  platform::Platform platform;
  int sm_count;
  bool wgmma;          // Whether the code that runs has the Hopper back end.
  bool rings = wgmma;  // And whether has_rings().
};

struct Plan {
  std::array<TileLaunch, 2> tiles;
  int tile_count;
  int chunk_min_rows;  // Requests with this many rows go to the long-chunk kernel. 0: none do.
};

// `equal_requests`: they share the rows equally. Otherwise max_q_len, if not 0, is a guess.
Plan plan_attention(const Gpu& gpu, const AttentionShape& shape, bool equal_requests, int max_q_len,
                    bool has_tree = false);

// Enough for any plan of this shape or a smaller one.
int64_t workspace_bytes(const Gpu& gpu, const AttentionShape& shape);

}  // namespace thrud

// How a block's threads work together. A warpgroup, which is four warps, streams tiles by itself.
// One or more of them make a team, which is a worker of the schedule: its members share a piece's
// rows of q, take a part of its tiles each, and add up their results in shared memory.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "plan/tile.h"

namespace thrud::cuda {

struct Warpgroup {
  THRUD_DEVICE static int index() { return static_cast<int>(threadIdx.x / kWarpgroupThreads); }
  THRUD_DEVICE static int thread() { return static_cast<int>(threadIdx.x % kWarpgroupThreads); }
  THRUD_DEVICE static int warp() { return static_cast<int>(threadIdx.x / 32 % kTileBlocks); }

  // The same for use off the main loop, where they are better worked out again than kept.
  THRUD_DEVICE static int fresh_index() {
    return static_cast<int>(ptx::here(threadIdx.x) / kWarpgroupThreads);
  }
  THRUD_DEVICE static int fresh_thread() {
    return static_cast<int>(ptx::here(threadIdx.x) % kWarpgroupThreads);
  }

  THRUD_DEVICE static void sync() { ptx::sync_threads(1 + index(), kWarpgroupThreads); }

  // The same, and whether any thread's `vote` is true.
  THRUD_DEVICE static bool any(bool vote) {
    return ptx::uniform(ptx::sync_threads_or(1 + index(), kWarpgroupThreads, vote));
  }
};

struct alignas(8) Team {
  int size = 1;
  int member = 0;  // This warpgroup's place in it.

  // This warpgroup's, where all have that size.
  THRUD_DEVICE static Team of(int size) {
    const int index = Warpgroup::fresh_index();
    return {size, index - teams_in(index, size) * size};
  }

  // Neighbours go to different multiprocessors, in case the last ones have no work.
  [[nodiscard]] THRUD_DEVICE int number() const {
    return teams_in(Warpgroup::fresh_index(), size) * static_cast<int>(gridDim.x) +
           ptx::block_index();
  }

  [[nodiscard]] THRUD_DEVICE int threads() const { return size * kWarpgroupThreads; }

  [[nodiscard]] THRUD_DEVICE int thread() const {
    return member * kWarpgroupThreads + Warpgroup::fresh_thread();
  }

  THRUD_DEVICE void sync() const { ptx::sync_threads(barrier(), threads()); }

 private:
  [[nodiscard]] THRUD_DEVICE int barrier() const {
    return 1 + kMostWarpgroups + Warpgroup::fresh_index() - member;
  }
};

}  // namespace thrud::cuda

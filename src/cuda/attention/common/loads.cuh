// Sums of the schedule's loads over a warp.
#pragma once

#include "core/schedule.h"
#include "cuda/ptx/arch.cuh"

namespace thrud::cuda {

THRUD_DEVICE Load load_from_lane(const Load& load, int lane) {
  return {__shfl_sync(ptx::kAllLanes, load.spans, lane),
          __shfl_sync(ptx::kAllLanes, load.items, lane),
          __shfl_sync(ptx::kAllLanes, load.longest, lane)};
}

// Adds to `sum` those of all earlier lanes. Only the first `lanes` get anything of use.
THRUD_DEVICE void add_earlier_lanes(Load& sum, int lanes) {
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) {
    const Load earlier = load_from_lane(sum, ptx::lane_index() - distance);
    if (ptx::lane_index() >= distance) sum.add(earlier);
  }
}

}  // namespace thrud::cuda

// The CUDA linear kernel's tiles for a problem: the caller's settings, completed by rules and cut
// down to what the GPU holds.
#pragma once

#include <algorithm>
#include <bit>

#include "core/linear_tiles.h"
#include "plan/attention_plan.h"

namespace thrud {

LinearLaunch plan_plain_linear(const Gpu& gpu, const LinearProblem& problem,
                               const LinearSettings& settings);

LinearLaunch plan_quantised_linear(const Gpu& gpu, const LinearFeatures& features,
                                   const LinearProblem& problem, const LinearSettings& settings);

// Otherwise the two products run one after the other.
bool can_overlap(const Gpu& gpu, const OverlappedProblem& problem);

OverlappedLaunch plan_overlapped(const Gpu& gpu, const OverlappedProblem& problem,
                                 const LinearSettings& settings);

// What the two planners share.
namespace linear_plan {

inline constexpr int kMaxDepth = 2048;
inline constexpr int kFewestStages = 2;
inline constexpr int kWantedStages = 3;

inline int floor_power(int x) { return static_cast<int>(std::bit_floor(static_cast<unsigned>(x))); }
inline int ceil_power(int x) { return static_cast<int>(std::bit_ceil(static_cast<unsigned>(x))); }
inline int wanted_or(int wanted, int otherwise) { return wanted != 0 ? wanted : otherwise; }

// For the stages.
inline int most_shared_bytes(const Gpu& gpu) {
  return gpu.platform.shared_per_block - kBarrierBytes;
}

inline int deepest_step(const Weight& weight, const LinearInstance& instance,
                        const LinearSettings& settings) {
  return std::clamp(
      std::min(floor_power(wanted_or(settings.tile_depth, kMaxDepth)), ceil_power(weight.k)),
      least_depth(instance.bits()), kMaxDepth);
}

// Sets the stages, to as many of `wanted_stages` as fit, and all that follows from them.
LinearLaunch with_stages(const Gpu& gpu, const LinearProblem& problem,
                         const LinearSettings& settings, LinearInstance instance, LinearTiles tiles,
                         int wanted_stages);

}  // namespace linear_plan
}  // namespace thrud

// The CUDA linear kernel's tiles for a problem: the caller's settings, completed by a heuristic and
// cut down to what the GPU holds.
#pragma once

#include "core/linear_tiles.h"
#include "plan/attention_plan.h"

namespace thrud {

LinearLaunch plan_linear(const Gpu& gpu, const LinearProblem& problem,
                         const LinearSettings& settings);

// Otherwise the two products run one after the other.
bool can_overlap(const Gpu& gpu, const OverlappedProblem& problem);

OverlappedLaunch plan_overlapped(const Gpu& gpu, const OverlappedProblem& problem,
                                 const LinearSettings& settings);

}  // namespace thrud

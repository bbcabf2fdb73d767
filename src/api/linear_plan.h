// The CUDA linear kernel's tiles for a problem: the caller's settings, completed by a heuristic and
// cut down to what the GPU holds.
#pragma once

#include "api/plan.h"
#include "core/linear_tiles.h"

namespace thrud::api {

LinearLaunch plan_linear(const Gpu& gpu, const LinearProblem& problem,
                         const LinearSettings& settings);

// Otherwise the two products run one after the other.
bool can_overlap(const Gpu& gpu, const OverlappedProblem& problem);

OverlappedLaunch plan_overlapped(const Gpu& gpu, const OverlappedProblem& problem,
                                 const LinearSettings& settings);

}  // namespace thrud::api

// Checks of array contents, which only host memory allows. They run before anything is written.
#pragma once

#include "core/problem.h"

namespace thrud::api {

// Each slot, and the value gain.
void check_slots(const SlotProblem& problem);

// Row ranges, lengths, the id of every page that a row may see, the slopes and the value gain.
void check_requests(const AttentionProblem& problem);

}  // namespace thrud::api

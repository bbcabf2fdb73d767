// Checks of array contents, which only host memory allows. They run before anything is written.
#pragma once

#include "core/problem.h"

namespace thrud::api {

void check_slots(const SlotProblem& problem);

// Row ranges, lengths, and the id of every page that a row may see.
void check_requests(const AttentionProblem& problem);

}  // namespace thrud::api

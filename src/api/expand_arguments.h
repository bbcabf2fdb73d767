// The arguments of thrud_expand.
#pragma once

#include "core/expand.h"
#include "thrud/thrud.h"

namespace thrud::api {

ExpandProblem checked_expand(const thrud_expand_args* args);

// Reads the spans and the page table, so they must be host memory.
void check_spans(const ExpandProblem& problem);

}  // namespace thrud::api

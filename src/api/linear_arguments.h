// From the caller's structs to checked linear problems.
#pragma once

#include "api/arguments.h"
#include "core/linear.h"

namespace thrud::api {

// Leaves `out` to add_checked_out(), since the reference has its own.
LinearProblem checked_linear(const thrud_linear_args& args);
void add_checked_out(void* out, int64_t out_stride, LinearProblem& problem);

LinearSettings checked_linear_settings(const thrud_linear_args& args);

OverlappedProblem checked_overlapped(const thrud_linear_args& args, const thrud_chain_args* chain);

QuantizeProblem checked_quantize(const thrud_quantize_args* args);

}  // namespace thrud::api

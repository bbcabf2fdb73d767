// The CPU linear kernels. The caller has checked every argument.
#pragma once

#include "core/linear.h"
#include "cpu/cpu.h"

namespace thrud::cpu {

// A row's bits depend neither on the other rows nor on the thread count.
void linear(const LinearProblem& problem, const Options& options);

void quantize(const QuantizeProblem& problem, const Options& options);

}  // namespace thrud::cpu

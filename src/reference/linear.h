#pragma once

#include "core/linear.h"

namespace thrud::reference {

// Writes contiguous [rows, n], and ignores problem.out.
void linear(const LinearProblem& problem, double* out);

}  // namespace thrud::reference

// Attention in float64, written to be read. It shares only the page decoder with the kernels.
#pragma once

#include "core/problem.h"

namespace thrud::reference {

// `out` is a contiguous [tokens, q_heads, head_dim], and `lse` [tokens, q_heads] or null. The
// problem's own outputs are ignored.
void attention(const AttentionProblem& problem, double* out, double* lse);

}  // namespace thrud::reference

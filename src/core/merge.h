// thrud_merge for one row.
#pragma once

#include "core/problem.h"

namespace thrud {

struct MergeWeights {
  float a;
  float b;
  float lse;
};

THRUD_SHARED MergeWeights merge_weights(float lse_a, float lse_b) {
  if (lse_a == -INFINITY && lse_b == -INFINITY) return {0.0F, 0.0F, -INFINITY};
  const float top = greater(lse_a, lse_b);
  const float a = expf(lse_a - top);
  const float b = expf(lse_b - top);
  return {a / (a + b), b / (a + b), top + logf(a + b)};
}

// A part with no weight is not read, so one that saw nothing may hold anything.
THRUD_SHARED void merge_element(const MergeProblem& problem, const MergeWeights& weights, int token,
                                int head, int channel) {
  const auto part = [&](const Tensor& out, float weight) {
    return weight == 0.0F ? 0.0F : weight * load_element(out.row(token, head), out.dtype, channel);
  };
  store_element(problem.out.row(token, head), problem.out.dtype, channel,
                part(problem.out_a, weights.a) + part(problem.out_b, weights.b));
}

}  // namespace thrud

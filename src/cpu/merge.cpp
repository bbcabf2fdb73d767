// thrud_merge.
#include "core/merge.h"

#include "cpu/kernels.h"

namespace thrud::cpu {

void merge(const MergeProblem& problem, const Options& options) {
  const int heads = problem.out.heads;
  const int64_t rows = int64_t{problem.out.tokens} * heads;
#pragma omp parallel for num_threads(options.threads) if (rows > kRowsWorthThreads)
  for (int64_t row = 0; row < rows; ++row) {
    const auto token = static_cast<int>(row / heads);
    const auto head = static_cast<int>(row % heads);
    const MergeWeights weights = merge_weights(problem.lse_a[row], problem.lse_b[row]);
    for (int channel = 0; channel < problem.out.dim; ++channel) {
      merge_element(problem, weights, token, head, channel);
    }
    if (problem.lse != nullptr) problem.lse[row] = weights.lse;
  }
}

}  // namespace thrud::cpu

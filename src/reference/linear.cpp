// A linear layer in float64, written to be read.
#include "reference/linear.h"

#include <vector>

namespace thrud::reference {
namespace {

double e2m1(int code) {
  constexpr double kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return (code & 8) != 0 ? -kMagnitudes[code & 7] : kMagnitudes[code & 7];
}

double stored_weight(const Weight& weight, Dtype dtype, int row, int column) {
  const uint8_t* values = weight.values.row(row);
  if (weight.format == WeightFormat::kPlain) return load_element(values, dtype, column);
  if (weight.format == WeightFormat::kFp8) return decode_e4m3(values[column]);
  return e2m1(values[column / 2] >> (column % 2 * 4) & 15) *
         decode_e4m3(weight.block_scales.row(row)[column / kNvfp4Block]);
}

}  // namespace

void linear(const LinearProblem& problem, double* out) {
  const Weight& weight = problem.weight;
  const Dtype dtype = problem.dtype;
  std::vector<double> values(weight.k);
  for (int n = 0; n < weight.n; ++n) {
    const double scale =
        weight.scales != nullptr ? weight.scales[int64_t{n} * weight.scale_stride] : 1;
    for (int k = 0; k < weight.k; ++k) values[k] = stored_weight(weight, dtype, n, k) * scale;
    for (int m = 0; m < problem.rows; ++m) {
      double sum = 0;
      for (int k = 0; k < weight.k; ++k)
        sum += values[k] * load_element(problem.x.row(m), dtype, k);
      if (problem.bias != nullptr) sum += load_element(problem.bias, dtype, n);
      if (problem.residual.data != nullptr) sum += load_element(problem.residual.row(m), dtype, n);
      out[int64_t{m} * weight.n + n] = sum;
    }
  }
}

}  // namespace thrud::reference

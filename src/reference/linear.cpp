// A linear layer in float64, written to be read.
#include "reference/linear.h"

#include <vector>

namespace thrud::reference {
namespace {

double e2m1(int code) {
  constexpr double kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return (code & 8) != 0 ? -kMagnitudes[code & 7] : kMagnitudes[code & 7];
}

double nvfp4(const uint8_t* values, int column, uint8_t scale) {
  return e2m1(values[column / 2] >> (column % 2 * 4) & 15) * decode_e4m3(scale);
}

// The scales are an array [n / 128][k / 64][row % 32][row / 32 % 4][block % 4].
uint8_t swizzled_scale(const Weight& weight, int row, int block) {
  const int64_t tile = block / 4;
  return weight.block_scales.row(row /
                                 128)[((tile * 32 + row % 32) * 4 + row / 32 % 4) * 4 + block % 4];
}

double stored_weight(const Weight& weight, Dtype dtype, int row, int column) {
  const uint8_t* values = weight.values.row(row);
  switch (weight.format) {
    case WeightFormat::kPlain:
      return load_element(values, dtype, column);
    case WeightFormat::kFp8:
      return decode_e4m3(values[column]);
    case WeightFormat::kInt8:
      return static_cast<int8_t>(values[column]);
    case WeightFormat::kFp8Blocks:
      return double{decode_e4m3(values[column])} *
             load_element(weight.block_scales.row(row / kFp8Block), Dtype::kFp32,
                          column / kFp8Block);
    case WeightFormat::kNvfp4:
      return nvfp4(values, column, weight.block_scales.row(row)[column / kNvfp4Block]);
    case WeightFormat::kNvfp4Swizzled:
      return nvfp4(values, column, swizzled_scale(weight, row, column / kNvfp4Block));
  }
  return 0;
}

// Column n of x weight^T + bias.
std::vector<double> projected(const LinearProblem& problem, int n) {
  const Weight& weight = problem.weight;
  const double scale =
      weight.scales != nullptr ? weight.scales[int64_t{n} * weight.scale_stride] : 1;
  std::vector<double> values(weight.k);
  for (int k = 0; k < weight.k; ++k) values[k] = stored_weight(weight, problem.dtype, n, k) * scale;
  std::vector<double> sums(problem.rows);
  for (int m = 0; m < problem.rows; ++m) {
    for (int k = 0; k < weight.k; ++k) {
      sums[m] += values[k] * load_element(problem.x.row(m), problem.dtype, k);
    }
    if (problem.bias != nullptr) sums[m] += load_element(problem.bias, problem.dtype, n);
  }
  return sums;
}

}  // namespace

void linear(const LinearProblem& problem, double* out) {
  const int columns = problem.columns();
  for (int n = 0; n < columns; ++n) {
    std::vector<double> y = projected(problem, n);
    if (problem.gated) {
      const std::vector<double> up = projected(problem, columns + n);
      for (int m = 0; m < problem.rows; ++m) y[m] = y[m] / (1 + std::exp(-y[m])) * up[m];
    }
    for (int m = 0; m < problem.rows; ++m) {
      if (problem.residual.data != nullptr)
        y[m] += load_element(problem.residual.row(m), problem.dtype, n);
      out[int64_t{m} * columns + n] = y[m];
    }
  }
}

}  // namespace thrud::reference

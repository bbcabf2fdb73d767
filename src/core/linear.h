// Checked linear problems. All strides count bytes.
#pragma once

#include "core/weight.h"

namespace thrud {

// With y = x [rows, k] weight^T + bias, out is y + residual. If gated, it is
// silu(first half of y) * (second half) + residual. Bias and residual may be null.
struct LinearProblem {
  Weight weight;
  Rows x;
  Rows residual;
  WrittenRows out;
  const uint8_t* bias;
  int32_t rows;
  Dtype dtype;
  bool gated;

  // Of out.
  [[nodiscard]] THRUD_SHARED constexpr int columns() const {
    return gated ? weight.n / 2 : weight.n;
  }

  // The problem for up to `most` rows of x, from `first` on.
  [[nodiscard]] LinearProblem slice(int first, int most) const {
    LinearProblem part = *this;
    part.rows = lesser(rows - first, most);
    part.x = x.from(first);
    part.residual = residual.from(first);
    part.out = out.from(first);
    return part;
  }
};

// The x of `second` is the columns of first.out that begin at `split`.
struct OverlappedProblem {
  LinearProblem first;
  LinearProblem second;
  int32_t split;
};

// The caller's wishes for the CUDA kernel. 0: none.
struct LinearSettings {
  int32_t blocks;
  int32_t tile_rows;
  int32_t tile_depth;
  int32_t stages;
  bool row_invariant;
};

struct QuantizeProblem {
  Rows source;
  WrittenRows codes;
  float* scales;
  int32_t n;
  int32_t k;
  Dtype dtype;
  WeightFormat format;  // Of the codes: fp8 or int8.
};

}  // namespace thrud

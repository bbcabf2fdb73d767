// Checked linear problems, and the formats of their weights. All strides count bytes.
#pragma once

#include <cfloat>

#include "core/tensor.h"

namespace thrud {

enum class WeightFormat : int32_t { kPlain, kFp8, kNvfp4 };

inline constexpr int kNvfp4Block = 16;  // Values that share an e4m3 scale.

template <class Byte>
struct RowsOf {
  Byte* data;
  int64_t stride;

  [[nodiscard]] THRUD_SHARED Byte* row(int64_t index) const { return data + index * stride; }
  [[nodiscard]] THRUD_SHARED RowsOf from(int64_t first_row, int64_t first_byte = 0) const {
    return {data == nullptr ? nullptr : row(first_row) + first_byte, stride};
  }
};

using Rows = RowsOf<const uint8_t>;
using WrittenRows = RowsOf<uint8_t>;

THRUD_SHARED constexpr int weight_bits(WeightFormat format, Dtype dtype) {
  if (format == WeightFormat::kPlain) return 8 * bytes_of(dtype);
  return format == WeightFormat::kFp8 ? 8 : 4;
}

struct Weight {
  Rows values;
  Rows block_scales;
  const float* scales;   // Null: 1.
  int32_t scale_stride;  // In floats: 0 or 1.
  int32_t n;
  int32_t k;
  WeightFormat format;
  bool constant;
};

// out [rows, n] = x [rows, k] weight^T + bias + residual. Bias and residual may be null.
struct LinearProblem {
  Weight weight;
  Rows x;
  Rows residual;
  WrittenRows out;
  const uint8_t* bias;
  int32_t rows;
  Dtype dtype;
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
};

// The bits of |x| order as the magnitudes do, with NaN above infinity.
THRUD_SHARED uint32_t magnitude_bits(float x) { return bits_as<uint32_t>(x) & 0x7FFFFFFF; }

// A row that is not finite keeps that in its scale, since the kernels read no NaN from a code.
THRUD_SHARED float fp8_row_scale(uint32_t largest_magnitude_bits) {
  const auto largest = bits_as<float>(largest_magnitude_bits);
  return largest <= FLT_MAX ? greater(largest / kE4m3Max, FLT_MIN) : NAN;
}

THRUD_SHARED uint8_t fp8_code(float x, float scale) {
  return std::isnan(scale) ? 0 : encode_e4m3(x / scale);
}

}  // namespace thrud

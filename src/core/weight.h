// The formats of a linear layer's weight. docs/linear.md gives their bytes. Strides count bytes.
#pragma once

#include <cfloat>

#include "core/tensor.h"

namespace thrud {

enum class WeightFormat : int32_t { kPlain, kFp8, kNvfp4, kInt8, kFp8Blocks, kNvfp4Swizzled };

inline constexpr const char* kWeightFormatNames[] = {"plain", "fp8",        "nvfp4",
                                                     "int8",  "fp8_blocks", "nvfp4_swizzled"};
inline constexpr int kWeightFormatCount = sizeof kWeightFormatNames / sizeof *kWeightFormatNames;

inline constexpr int kNvfp4Block = 16;  // Values of a row that share an e4m3 scale.
inline constexpr int kFp8Block = 128;   // Rows, and values of each, that share a float32 scale.
inline constexpr float kInt8Max = 127;

// Swizzled scales come in tiles of 128 rows x 4 scales. Rows r, r + 32, r + 64 and r + 96 of a tile
// lie side by side in its r-th 16 bytes.
inline constexpr int kSwizzledRows = 128;
inline constexpr int kScaleWordBytes = 4;
inline constexpr int kSwizzledTileBytes = kSwizzledRows * kScaleWordBytes;

THRUD_SHARED constexpr int place_in_swizzled_tile(uint32_t row) {
  return static_cast<int>(row % 32 * 4 + row % kSwizzledRows / 32) * kScaleWordBytes;
}

THRUD_SHARED constexpr int weight_bits(WeightFormat format, Dtype dtype) {
  switch (format) {
    case WeightFormat::kPlain:
      return 8 * bytes_of(dtype);
    case WeightFormat::kFp8:
    case WeightFormat::kInt8:
    case WeightFormat::kFp8Blocks:
      return 8;
    case WeightFormat::kNvfp4:
    case WeightFormat::kNvfp4Swizzled:
      return 4;
  }
  return 0;
}

THRUD_SHARED constexpr bool is_nvfp4(WeightFormat format) {
  return format == WeightFormat::kNvfp4 || format == WeightFormat::kNvfp4Swizzled;
}

// In every format, a row's block scales are a run of 4-byte words. This is how many values one word
// serves, or 0 if the format has no block scales.
THRUD_SHARED constexpr int values_per_scale_word(WeightFormat format) {
  if (is_nvfp4(format)) return kScaleWordBytes * kNvfp4Block;
  return format == WeightFormat::kFp8Blocks ? kFp8Block : 0;
}

THRUD_SHARED constexpr int scale_word_stride(WeightFormat format) {
  return format == WeightFormat::kNvfp4Swizzled ? kSwizzledTileBytes : kScaleWordBytes;
}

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

struct Weight {
  Rows values;
  Rows block_scales;     // Except in plain NVFP4, one of these rows serves 128 of the weight's.
  const float* scales;   // For the tensor or for each row. Null: 1.
  int32_t scale_stride;  // In floats: 0 or 1.
  int32_t n;
  int32_t k;
  WeightFormat format;
  bool constant;

  // The first word of a row's block scales.
  [[nodiscard]] THRUD_SHARED const uint8_t* block_scales_of(uint32_t row) const {
    if (format == WeightFormat::kFp8Blocks) return block_scales.row(row / kFp8Block);
    if (format != WeightFormat::kNvfp4Swizzled) return block_scales.row(row);
    return block_scales.row(row / kSwizzledRows) + place_in_swizzled_tile(row);
  }
};

// The bits of |x| order as the magnitudes do, with NaN above infinity.
THRUD_SHARED uint32_t magnitude_bits(float x) { return bits_as<uint32_t>(x) & 0x7FFFFFFF; }

// For fp8 or int8. A row that is not finite keeps that in its scale, since no code is read as NaN.
THRUD_SHARED float row_scale(WeightFormat format, uint32_t largest_magnitude_bits) {
  const auto largest = bits_as<float>(largest_magnitude_bits);
  const float largest_code = format == WeightFormat::kInt8 ? kInt8Max : kE4m3Max;
  return largest <= FLT_MAX ? greater(largest / largest_code, FLT_MIN) : NAN;
}

THRUD_SHARED uint8_t weight_code(WeightFormat format, float x, float scale) {
  if (std::isnan(scale)) return 0;
  return format == WeightFormat::kInt8 ? static_cast<uint8_t>(static_cast<int>(rintf(x / scale)))
                                       : encode_e4m3(x / scale);
}

}  // namespace thrud

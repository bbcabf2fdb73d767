// The one table of cache formats.
#pragma once

#include "core/portable.h"

namespace thrud {

enum class Format : int32_t { kBf16, kFp16, kFp8, kFp6, kK6v4, kInt4 };
enum class Part : int32_t { kKey, kValue };

inline constexpr int kFormatCount = 6;
inline constexpr int kMaxHeadDim = 256;

// Pages are whole blocks. A block is what one warp copies and what a packed format interleaves.
inline constexpr int kBlockTokens = 16;

struct FormatInfo {
  const char* name;
  int key_bits;
  int value_bits;
  bool packed;  // Blocks in Thrud's own layout, a scale a row, transformed keys.

  [[nodiscard]] THRUD_SHARED constexpr int bits(Part part) const {
    return part == Part::kKey ? key_bits : value_bits;
  }

  // Four bits cannot hold a row's few large channels beside the rest, so they are spread out.
  [[nodiscard]] THRUD_SHARED constexpr bool rotates_values() const { return value_bits == 4; }
};

THRUD_SHARED constexpr FormatInfo format_info(Format format) {
  constexpr FormatInfo kTable[kFormatCount] = {
      {"bf16", 16, 16, false}, {"fp16", 16, 16, false}, {"fp8", 8, 8, false},
      {"fp6", 6, 6, true},     {"k6v4", 6, 4, true},    {"int4", 4, 4, true},
  };
  return kTable[static_cast<int>(format)];
}

// A packed block is the keys' codes, a (key, value) pair of bf16 scales for each token, and the
// values' codes. The scales follow the keys because the softmax needs both before it needs V.
struct BlockLayout {
  int key_bytes;
  int scale_bytes;
  int value_bytes;

  [[nodiscard]] THRUD_SHARED constexpr int values_at() const { return key_bytes + scale_bytes; }
  [[nodiscard]] THRUD_SHARED constexpr int bytes() const { return values_at() + value_bytes; }
};

THRUD_SHARED constexpr BlockLayout block_layout(Format format, int head_dim) {
  const FormatInfo info = format_info(format);
  return {kBlockTokens * head_dim * info.key_bits / 8, info.packed ? kBlockTokens * 4 : 0,
          kBlockTokens * head_dim * info.value_bits / 8};
}

}  // namespace thrud

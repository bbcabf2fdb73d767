// The one table of cache formats.
#pragma once

#include "core/head.h"

namespace thrud {

enum class Format : int32_t { kBf16, kFp16, kFp8, kFp6, kK6v4, kInt4 };

inline constexpr int kFormatCount = 6;

// Pages are whole blocks. A block is what one warp copies and what a packed format interleaves.
inline constexpr int kBlockTokens = 16;

// How one number of a key or a value is stored.
enum class Encoding : int32_t { kBf16, kFp16, kE4m3, kE2m3, kInt4 };

THRUD_SHARED constexpr int bits_of(Encoding encoding) {
  switch (encoding) {
    case Encoding::kBf16:
    case Encoding::kFp16:
      return 16;
    case Encoding::kE4m3:
      return 8;
    case Encoding::kE2m3:
      return 6;
    case Encoding::kInt4:
      return 4;
  }
  return 0;
}

struct FormatInfo {
  const char* name;
  Encoding keys;
  Encoding values;
  bool packed;  // Blocks in Thrud's own layout, a scale a row, transformed keys.

  [[nodiscard]] THRUD_SHARED constexpr Encoding encoding(Part part) const {
    return part == Part::kKey ? keys : values;
  }

  // Such a cache holds the caller's numbers as they are, and an MMA reads them without unpacking.
  [[nodiscard]] THRUD_SHARED constexpr bool sixteen_bit() const {
    return keys == Encoding::kBf16 || keys == Encoding::kFp16;
  }

  // int4 cannot hold a row's few large channels beside the rest, so they are spread out.
  [[nodiscard]] THRUD_SHARED constexpr bool rotates_values() const {
    return values == Encoding::kInt4;
  }
};

THRUD_SHARED constexpr FormatInfo format_info(Format format) {
  constexpr FormatInfo kTable[kFormatCount] = {
      {"bf16", Encoding::kBf16, Encoding::kBf16, false},
      {"fp16", Encoding::kFp16, Encoding::kFp16, false},
      {"fp8", Encoding::kE4m3, Encoding::kE4m3, false},
      {"fp6", Encoding::kE2m3, Encoding::kE2m3, true},
      {"k6v4", Encoding::kE2m3, Encoding::kInt4, true},
      {"int4", Encoding::kInt4, Encoding::kInt4, true},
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

// The channels that a cache keeps for a model's head.
constexpr HeadShape stored_shape(Format format, HeadShape head) {
  return format_info(format).packed ? packed_shape(head) : head;
}

THRUD_SHARED constexpr BlockLayout block_layout(Format format, HeadShape stored) {
  const FormatInfo info = format_info(format);
  return {kBlockTokens * stored.key_dim * bits_of(info.keys) / 8,
          info.packed ? kBlockTokens * 4 : 0,
          kBlockTokens * stored.value_dim * bits_of(info.values) / 8};
}

}  // namespace thrud

// One token and head of thrud_expand.
#pragma once

#include "cpu/vector/row.h"

namespace thrud::cpu::THRUD_SET {

// Eight times the value of field j of a word. Integers, and no branch, so that loops vectorise.
THRUD_INLINE int eighths(packed::E2m3 /*code*/, int nibble, int outer_bits, int j) {
  const int code = nibble << 1 | (outer_bits >> (7 - j) & 1);
  const int magnitude = code + greater(code - 16, 0) + 2 * greater(code - 24, 0);
  return (outer_bits >> (15 - j) & 1) != 0 ? -magnitude : magnitude;
}

THRUD_INLINE int eighths(packed::Int4 /*code*/, int nibble, int /*outer_bits*/, int /*j*/) {
  return 8 * nibble - 60;
}

// `group` is the start of a block's keys or values. A half group leaves junk past the row's size.
template <class Code>
void unpack_codes(const uint8_t* group, int token, float scale, Row& row) {
  constexpr int kWords = packed::kChunkRowBytes / 2;
  for (int first = 0; first < row.size; first += packed::kGroupChannels) {
    const bool half = packed::in_half_group(row.size, first);
    const uint8_t* codes = group + int64_t{token} * packed::kChunkRowBytes;
    uint16_t words[3][kWords] = {};
    for (int64_t chunk = 0; chunk < Code::kChunks; ++chunk) {
      std::memcpy(words[chunk], codes + (half ? 0 : chunk * packed::kChunkBytes),
                  packed::kChunkRowBytes);
    }
    for (int u = 0; half && Code::kChunks == 3 && u < kWords; ++u) {
      words[2][u] = packed::pairs_from_byte(group[packed::half_group_byte_at(token) + 2 * u]);
    }
    THRUD_UNROLL
    for (int j = 0; j < packed::kGroupChannels / kWords; ++j) {
#pragma omp simd
      for (int u = 0; u < kWords; ++u) {
        const int value = eighths(Code{}, words[j / 4][u] >> (4 * (j % 4)) & 15, words[2][u], j);
        row.at[first + kWords * j + u] = static_cast<float>(value) / 8 * scale;
      }
    }
    group += Code::kGroupBytes;
  }
}

inline void load_packed(const Cache& cache, Part part, TokenPlace at, int head, Row& row) {
  const FormatInfo info = format_info(cache.format);
  const BlockLayout layout = cache.block();
  const bool key = part == Part::kKey;
  const uint8_t* block = cache.keys.block(at.page, head, at.block);
  const uint8_t* codes = block + (key ? 0 : layout.values_at());
  const float scale =
      load_element(block + layout.key_bytes, Dtype::kBf16, 2 * at.token + static_cast<int>(part));
  if (info.encoding(part) == Encoding::kInt4) {
    unpack_codes<packed::Int4>(codes, at.token, scale, row);
  } else {
    unpack_codes<packed::E2m3>(codes, at.token, scale, row);
  }
  if (key || info.rotates_values()) row.unrotate();
  row.resize(cache.head.dim(part));
  row.combine<times>(key ? cache.key_gain : cache.value_gain, head);
}

inline void expand_row(const ExpandProblem& problem, const RowSource& source, int token, int head) {
  for (const Part part : {Part::kKey, Part::kValue}) {
    Row row(problem.cache.stored.dim(part));
    if (!source.cached) {
      for (int c = 0; c < row.size; c += kLanes) store(row.at + c, splat(source.filler));
    } else if (format_info(problem.cache.format).packed) {
      load_packed(problem.cache, part, source.place, head, row);
    } else {
      decode_stored(problem.cache, part, source.place, head, row.at);
    }
    const Tensor& out = part == Part::kKey ? problem.k : problem.v;
    row.resize(out.dim);
    row.write(out.row(token, head), out.dtype);
  }
}

}  // namespace thrud::cpu::THRUD_SET

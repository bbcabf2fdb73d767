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

// `codes` is the token's row in the first chunk of a block's keys or values.
template <class Code>
void unpack_codes(const uint8_t* codes, float scale, Row& row) {
  constexpr int kWords = packed::kChunkRowBytes / 2;
  for (int first = 0; first < row.size; first += packed::kGroupChannels) {
    uint16_t words[3][kWords] = {};
    for (int64_t chunk = 0; chunk < Code::kChunks; ++chunk) {
      std::memcpy(words[chunk], codes + chunk * packed::kChunkBytes, packed::kChunkRowBytes);
    }
    THRUD_UNROLL
    for (int j = 0; j < packed::kGroupChannels / kWords; ++j) {
#pragma omp simd
      for (int u = 0; u < kWords; ++u) {
        const int value = eighths(Code{}, words[j / 4][u] >> (4 * (j % 4)) & 15, words[2][u], j);
        row.at[first + kWords * j + u] = static_cast<float>(value) / 8 * scale;
      }
    }
    codes += Code::kGroupBytes;
  }
}

inline void load_packed(const Cache& cache, Part part, TokenPlace at, int head, Row& row) {
  const FormatInfo info = format_info(cache.format);
  const BlockLayout layout = cache.block();
  const bool key = part == Part::kKey;
  const uint8_t* block = cache.keys.block(at.page, head, at.block);
  const uint8_t* codes =
      block + (key ? 0 : layout.values_at()) + int64_t{at.token} * packed::kChunkRowBytes;
  const float scale =
      load_element(block + layout.key_bytes, Dtype::kBf16, 2 * at.token + static_cast<int>(part));
  if (info.encoding(part) == Encoding::kInt4) {
    unpack_codes<packed::Int4>(codes, scale, row);
  } else {
    unpack_codes<packed::E2m3>(codes, scale, row);
  }
  if (key || info.rotates_values()) row.unrotate();
  if (!key || cache.key_gain == nullptr) return;
  const float* gain = cache.key_gain + int64_t{head} * row.size;
  for (int c = 0; c < row.size; c += kLanes) {
    store(row.at + c, row.vector(c) * load<Floats>(gain + c));
  }
}

inline void expand_row(const ExpandProblem& problem, const RowSource& source, int token, int head) {
  for (const Part part : {Part::kKey, Part::kValue}) {
    Row row(problem.cache.head.key_dim);
    if (!source.cached) {
      for (int c = 0; c < row.size; c += kLanes) store(row.at + c, splat(source.filler));
    } else if (format_info(problem.cache.format).packed) {
      load_packed(problem.cache, part, source.place, head, row);
    } else {
      decode_stored(problem.cache, part, source.place, head, row.at);
    }
    const Tensor& out = part == Part::kKey ? problem.k : problem.v;
    row.write(out.row(token, head), out.dtype);
  }
}

}  // namespace thrud::cpu::THRUD_SET

// Encoding one token and head.
#pragma once

#include "cpu/vector/row.h"

namespace thrud::cpu::THRUD_SET {

// encode_e2m3 for a vector. The code rises by 8, 4 and then 2 for each unit of magnitude.
THRUD_INLINE Words encode_e2m3_lanes(Floats x) {
  const Floats magnitude = smaller(as<Floats>(magnitude_bits(x)), splat(kE2m3Max));
  const Ints from_two = smaller(Isa::round(magnitude * 4) + 8, Isa::round(magnitude * 2) + 16);
  return as<Words>(smaller(Isa::round(magnitude * 8), from_two)) | (as<Words>(x) >> 26 & 32);
}

// `codes` is the token's row in the first chunk. Returns the scale.
inline uint16_t write_fp6(const Row& row, uint8_t* codes) {
  Ints largest{};
  for (int c = 0; c < row.size; c += kLanes) {
    largest = larger(largest, magnitude_bits(row.vector(c)));
  }
  const fp6::RowScale scale = fp6::row_scale(as<Floats>(largest_lane(largest))[0]);

  for (int first = 0; first < row.size; first += fp6::kGroupChannels) {
    uint32_t code[fp6::kGroupChannels];
    for (int c = 0; c < fp6::kGroupChannels; c += kLanes) {
      store(code + c, encode_e2m3_lanes(row.vector(first + c) * scale.inverse));
    }
    uint16_t words[3][8] = {};
    THRUD_UNROLL
    for (int j = 0; j < 8; ++j) {
      for (int u = 0; u < 8; ++u) {
        words[j / 4][u] |= fp6::nibble_bits(code[8 * j + u], j);
        words[2][u] |= fp6::pair_bits(code[8 * j + u], j);
      }
    }
    for (const auto& chunk_row : words) {
      memcpy(codes, chunk_row, fp6::kChunkRowBytes);
      codes += fp6::kChunkBytes;
    }
  }
  return scale.code;
}

inline void transform_key(const Cache& cache, int head, Row& key) {
  const int64_t first = int64_t{head} * cache.head_dim;
  for (int c = 0; c < key.size; c += kLanes) {
    Floats x = key.vector(c);
    if (cache.key_offset != nullptr) x -= load<Floats>(cache.key_offset + first + c);
    if (cache.key_gain != nullptr) x /= load<Floats>(cache.key_gain + first + c);
    store(key.at + c, x);
  }
  key.rotate();
}

inline void write_plain(const Row& row, Format format, const CacheSide& side, TokenPlace at,
                        int head) {
  uint8_t* to = side.block(at.page, head, at.block) + at.token * side.token_stride;
  if (format != Format::kFp8) {
    return row.write(to, format == Format::kBf16 ? Dtype::kBf16 : Dtype::kFp16);
  }
  const float scale = side.scale(head);
  for (int c = 0; c < row.size; ++c) to[c] = encode_e4m3(row.at[c] / scale);
}

inline void append_row(const SlotProblem& problem, int token, int head) {
  const Cache& cache = problem.cache;
  const TokenPlace at = cache.place(problem.slots[token]);
  Row key(problem.k, token, head);
  const Row value(problem.v, token, head);
  if (cache.format != Format::kFp6) {
    write_plain(key, cache.format, cache.keys, at, head);
    write_plain(value, cache.format, cache.values, at, head);
    return;
  }
  transform_key(cache, head, key);
  const BlockLayout layout = block_layout(Format::kFp6, cache.head_dim);
  uint8_t* block = cache.keys.block(at.page, head, at.block);
  uint8_t* codes = block + int64_t{at.token} * fp6::kChunkRowBytes;
  const uint16_t scales[] = {write_fp6(key, codes), write_fp6(value, codes + layout.values_at())};
  memcpy(block + layout.key_bytes + at.token * sizeof scales, scales, sizeof scales);
}

}  // namespace thrud::cpu::THRUD_SET

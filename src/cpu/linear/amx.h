// The product on AMX's tile units, included into the namespace of bf16 operands.
//
// A tile is 16 lines. The left one has an operand from each of 16 rows of the weight. Line i of the
// right one has the i-th pair of an operand from each of 16 rows of x.
// The sums have a line for each row of the weight.
#pragma once

#include "cpu/linear/product.h"

namespace thrud::cpu::THRUD_SET::amx {

inline constexpr int kTileRows = 16;
inline constexpr int kTileBytes = kTileRows * kVectorBytes;
inline constexpr int kBlockRows = 2 * kTileRows;  // Of the weight and of x, multiplied together.
inline constexpr int kRunOperands = 4;            // Decoded from each row at a time.
inline constexpr int kOperandsAhead = 4;          // Fetched along each row.

struct alignas(kCacheLineBytes) TileShapes {
  uint8_t palette_and_reserved[16] = {1};
  uint16_t line_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t lines[16] = {16, 16, 16, 16, 16, 16, 16, 16};
};

inline constexpr TileShapes kTileShapes;

inline void prepare_row(const LinearProblem& problem, int row, WrittenRows prepared) {
  constexpr int kPairBytes = 4;
  uint8_t* to = prepared.row(row - row % kTileRows) + int64_t{row % kTileRows} * kPairBytes;
  const uint8_t* from = problem.x.row(row);
  const int64_t pairs = problem.weight.k / 2;
  for (int64_t pair = 0; pair < pairs; ++pair) {
    memcpy(to + pair * kVectorBytes, from + pair * kPairBytes, kPairBytes);
  }
}

// Adds an operand of each row. Tiles 0 to 3 are sums, 4 and 5 the weight's, and 6 and 7 x's.
THRUD_INLINE void add_operand(Rows weights, Rows x, bool two_x_tiles) {
  asm volatile("" : : : "memory");  // GCC does not know that a tile load reads memory.
  _tile_loadd(6, x.row(0), kVectorBytes);
  _tile_loadd(4, weights.row(0), weights.stride);
  _tile_dpbf16ps(0, 4, 6);
  _tile_loadd(5, weights.row(kTileRows), weights.stride);
  _tile_dpbf16ps(1, 5, 6);
  if (two_x_tiles) {
    _tile_loadd(7, x.row(kTileRows), kVectorBytes);
    _tile_dpbf16ps(2, 4, 7);
    _tile_dpbf16ps(3, 5, 7);
  }
  asm volatile("" : : : "memory");
}

THRUD_INLINE Floats widened(const uint8_t* from, __mmask16 live) {
  return as<Floats>(as<Words>(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(live, from))) << 16);
}

// Writes `count` columns from `first` on, for `x_rows` rows from `first_x_row` on.
inline void write_tile(const LinearProblem& problem, const float (*sums)[kBlockRows], int first,
                       int count, int first_x_row, int x_rows) {
  const auto live = static_cast<__mmask16>((1U << count) - 1);
  const int64_t offset = int64_t{first} * Isa::kOperandBytes;
  const Weight& weight = problem.weight;
  Floats scales = splat(weight.scales == nullptr ? 1 : *weight.scales);
  if (weight.scales != nullptr && weight.scale_stride != 0) {
    scales = _mm512_maskz_loadu_ps(live, weight.scales + first);
  }
  const Floats biases = problem.bias == nullptr ? Floats{} : widened(problem.bias + offset, live);
  const auto column = as<__m512i>(lane_numbers() * kBlockRows);
  for (int m = 0; m < x_rows; ++m) {
    Floats y = as<Floats>(_mm512_i32gather_ps(column, *sums + m, sizeof(float))) * scales + biases;
    if (problem.residual.data != nullptr)
      y += widened(problem.residual.row(first_x_row + m) + offset, live);
    uint8_t* out = problem.out.row(first_x_row + m);
    if (problem.gated) {
      _mm512_mask_storeu_ps(reinterpret_cast<float*>(out) + first, live, y);
    } else {
      _mm256_mask_storeu_epi16(out + offset, live, as<__m256i>(_mm512_cvtneps_pbh(y)));
    }
  }
}

template <class Codec>
void multiply_block(const LinearProblem& problem, Rows x, int first, int count, int first_x_row) {
  static_assert(Codec::kFactor == 1);
  constexpr int kRunBytes = kRunOperands * kValues * Codec::kBits / 8;
  const Weight& weight = problem.weight;
  const int x_rows = lesser(problem.rows - first_x_row, kBlockRows);
  const int operands = ceil_div(weight.k, kValues);
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);

  const auto x_at = [&](int64_t at) { return x.from(first_x_row, at * kTileBytes); };
  const int stored = Codec::kBits == 16 && count == kBlockRows ? weight.k / kValues : 0;
  for (int at = 0; at < stored; ++at) {
    const int later = at + kOperandsAhead;
    const Rows next = later < stored ? weight.values.from(first, int64_t{later} * kVectorBytes)
                                     : weight.values.from(first + kBlockRows,
                                                          int64_t{later - stored} * kVectorBytes);
    for (int n = 0; n < kBlockRows; ++n) __builtin_prefetch(next.row(n), 0, 2);
    add_operand(weight.values.from(first, int64_t{at} * kVectorBytes), x_at(at),
                x_rows > kTileRows);
  }

  // Codes, and the ends of a 16-bit weight, go through the first-level cache.
  Operand weights[kBlockRows][kRunOperands];
  const uint8_t* ahead = weight.values.row(first + kBlockRows);
  for (int at = stored; at < operands; at += kRunOperands) {
    const int run = lesser(kRunOperands, operands - at);
    for (int n = 0; n < kBlockRows; ++n, ahead += kRunBytes) {
      for (int line = 0; line < kRunBytes; line += kCacheLineBytes) {
        __builtin_prefetch(ahead + line, 0, 2);
      }
      decode_run<Codec>(weight.values.row(first + lesser(n, count - 1)), nullptr, at * kValues,
                        weight.k, run, weights[n]);
    }
    for (int i = 0; i < run; ++i) {
      add_operand({reinterpret_cast<const uint8_t*>(&weights[0][i]), sizeof weights[0]},
                  x_at(at + i), x_rows > kTileRows);
    }
  }

  alignas(kCacheLineBytes) float sums[kBlockRows][kBlockRows];
  _tile_stored(0, &sums[0][0], sizeof sums[0]);
  _tile_stored(1, &sums[kTileRows][0], sizeof sums[0]);
  _tile_stored(2, &sums[0][kTileRows], sizeof sums[0]);
  _tile_stored(3, &sums[kTileRows][kTileRows], sizeof sums[0]);
  for (int n = 0; n < count; n += kTileRows) {
    write_tile(problem, sums + n, first + n, lesser(count - n, kTileRows), first_x_row, x_rows);
  }
}

template <class Codec>
void multiply_with(const LinearProblem& problem, Rows x, int first_row, int end_row) {
  _tile_loadconfig(&kTileShapes);
  for (int first = first_row; first < end_row; first += kBlockRows) {
    for (int first_x_row = 0; first_x_row < problem.rows; first_x_row += kBlockRows) {
      multiply_block<Codec>(problem, x, first, lesser(end_row - first, kBlockRows), first_x_row);
    }
  }
  _tile_release();
}

}  // namespace thrud::cpu::THRUD_SET::amx

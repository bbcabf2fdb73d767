// The one matrix product, which serves for q K^T and for P V: rows of 64 times a 64 x 64 panel.
//
// A 32-bit cell of either factor is one float, or two int16 that are neighbours in the sum, or four
// bytes (byte_product.h).
#pragma once

#include "cpu/vector/lookahead.h"
#include "cpu/vector/math.h"

namespace thrud::cpu::THRUD_SET {

// Tokens or channels.
inline constexpr int kPanelSize = kTileTokens;
inline constexpr int kStripVectors = kPanelSize / kLanes;

using Strip = Several<Floats, kStripVectors>;

template <class Cells>
inline constexpr int kDepth = kPanelSize / (std::is_same_v<Cells, Floats> ? 1
                                            : std::is_same_v<Cells, Ints> ? 2
                                                                          : 4);

// The right factor: part of a tile's K or V, unpacked. It stays in the first-level cache.
template <class Cells>
struct Panel {
  Cells at[kDepth<Cells>][kStripVectors];
};

// Each lane of `pairs` is two int16, for rows 2 * pair and 2 * pair + 1 of the matrix.
THRUD_INLINE void put_pairs(Panel<Ints>& panel, int pair, int vector, Ints pairs) {
  panel.at[pair][vector] = pairs;
}

THRUD_INLINE void put_pairs(Panel<Floats>& panel, int64_t pair, int vector, Ints pairs) {
  const Ints lows = as<Ints>(as<Words>(pairs) << 16) >> 16;
  panel.at[2 * pair][vector] = __builtin_convertvector(lows, Floats);
  panel.at[2 * pair + 1][vector] = __builtin_convertvector(pairs >> 16, Floats);
}

// A row of the left factor: 64 numbers, each its cell's value times `unit`.
template <class Cells>
struct Operand {
  Cells cells[kDepth<Cells> / kLanes];
  float unit;

  [[nodiscard]] THRUD_INLINE Cells broadcast(int cell) const {
    using Cell = std::remove_cvref_t<decltype(cells[0][0])>;
    return load<Cell>(reinterpret_cast<const Cell*>(cells) + cell) - Cells{};
  }
};

THRUD_INLINE void pack(const Strip& strip, Operand<Floats>& operand) {
  THRUD_UNROLL
  for (int i = 0; i < kStripVectors; ++i) operand.cells[i] = strip.at[i];
  operand.unit = 1;
}

// The largest number gets all 15 bits. A NaN or an infinity is carried by the unit.
template <class Set = Isa>  // Only sets that multiply integers have `narrow`.
THRUD_INLINE void pack(const Strip& strip, Operand<Ints>& operand, float largest_cell = 32767) {
  Ints largest = as<Ints>(splat(0x1p-110F));  // Keeps the unit and its inverse normal.
  THRUD_UNROLL
  for (const Floats x : strip.at) largest = larger(largest, magnitude_bits(x));
  const auto range = as<Floats>(largest_lane(largest));
  const Floats inverse = largest_cell / range;
  THRUD_UNROLL
  for (int i = 0; i < kStripVectors; i += 2) {
    operand.cells[i / 2] = as<Ints>(
        Set::narrow(Isa::round(strip.at[i] * inverse), Isa::round(strip.at[i + 1] * inverse)));
  }
  operand.unit = range[0] * (1 / largest_cell);
}

// How often a product fetches ahead for each Isa::kProductRows rows.
template <class Cells>
inline constexpr int kPassFetches = std::is_same_v<Cells, Floats> ? 16 : 4;

template <class Cells>
int product_fetches(int rows) {
  return ceil_div(rows, Isa::kProductRows) * kPassFetches<Cells>;
}

template <int kRows, class Cells>
THRUD_INLINE void add_register_tile(const Operand<Cells>* left, const Panel<Cells>& panel,
                                    int first_vector, Strip* out, Lookahead& ahead) {
  // The register tiles across a strip share its fetches.
  constexpr int kTilesAcross = kStripVectors / Isa::kProductVectors;
  constexpr int kFetchCells = kDepth<Cells> * kTilesAcross / kPassFetches<Cells>;
  Cells sums[kRows][Isa::kProductVectors] = {};
  for (int first = 0; first < kDepth<Cells>; first += kFetchCells) {
    ahead.fetch();
    THRUD_PRAGMA(GCC unroll Isa::kProductCells)
    for (int cell = first; cell < first + kFetchCells; ++cell) {
      THRUD_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Cells x = left[row].broadcast(cell);
        THRUD_UNROLL
        for (int i = 0; i < Isa::kProductVectors; ++i) {
          sums[row][i] = Isa::multiply_add(x, panel.at[cell][first_vector + i], sums[row][i]);
        }
      }
    }
  }
  THRUD_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const Floats unit = splat(left[row].unit);
    THRUD_UNROLL
    for (int i = 0; i < Isa::kProductVectors; ++i) {
      Floats& total = out[row].at[first_vector + i];
      total = Isa::multiply_add(__builtin_convertvector(sums[row][i], Floats), unit, total);
    }
  }
}

template <int kRows, class Cells>
__attribute__((noinline)) void add_rows(const Operand<Cells>* left, const Panel<Cells>& panel,
                                        Strip* out, Lookahead& ahead) {
  for (int first = 0; first < kStripVectors; first += Isa::kProductVectors) {
    add_register_tile<kRows>(left, panel, first, out, ahead);
  }
}

// out += left x panel. A row's result does not depend on the other rows.
template <class Cells, int kRows = Isa::kProductRows>
THRUD_INLINE void add_product(const Operand<Cells>* left, int rows, const Panel<Cells>& panel,
                              Strip* out, Lookahead& ahead) {
  for (; rows >= kRows; rows -= kRows, left += kRows, out += kRows) {
    add_rows<kRows>(left, panel, out, ahead);
  }
  if constexpr (kRows > 1) {
    if (rows > 0) add_product<Cells, kRows - 1>(left, rows, panel, out, ahead);
  }
}

}  // namespace thrud::cpu::THRUD_SET

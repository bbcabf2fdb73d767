// The product of product.h for sets that multiply bytes. A cell is four neighbours in the sum.
//
// The panel's small integers fit a byte. The left factor needs 16 bits, so each of its numbers is
// 256 x high + low, and the two parts are multiplied apart.
#pragma once

#include "cpu/vector/product.h"

namespace thrud::cpu::THRUD_SET {

// An even pair waits in its cell for the odd one, which must come later.
THRUD_INLINE void put_pairs(Panel<Bytes>& panel, int pair, int vector, Ints pairs) {
  Bytes& cells = panel.at[pair / 2][vector];
  cells = pair % 2 == 0 ? as<Bytes>(pairs) : Isa::join_pairs(as<Ints>(cells), pairs);
}

template <>
struct Operand<Bytes> {
  Bytes lows[kDepth<Bytes> / kLanes];
  Bytes highs[kDepth<Bytes> / kLanes];
  float unit;
};

THRUD_INLINE void pack(const Strip& strip, Operand<Bytes>& operand) {
  constexpr float kLargest = 256 * 127 + 127;
  Operand<Ints> whole;
  pack(strip, whole, kLargest);
  THRUD_UNROLL
  for (int i = 0; i < kDepth<Bytes> / kLanes; ++i) {
    const auto first = as<Shorts>(whole.cells[2 * i]);
    const auto second = as<Shorts>(whole.cells[2 * i + 1]);
    operand.lows[i] = Isa::narrow(first, second, 0);
    // A low byte counts as signed, so it borrows from the high one.
    operand.highs[i] =
        Isa::narrow(as<Shorts>(as<Halves>(first) + 128), as<Shorts>(as<Halves>(second) + 128), 1);
  }
  operand.unit = whole.unit;
}

// With two sums for each result, the registers hold this many vectors of each row.
inline constexpr int kByteVectors = 2;

template <int kRows>
struct ByteSums {
  Ints lows[kRows][kByteVectors] = {};
  Ints highs[kRows][kByteVectors] = {};

  // Adds the cells that are lanes kLane and up of the left factor's vector `step`.
  template <int kLane = 0>
  THRUD_INLINE void add(const Operand<Bytes>* left, const Panel<Bytes>& panel, int step,
                        int first_vector) {
    THRUD_UNROLL
    for (int i = 0; i < kByteVectors; ++i) {
      const Bytes right = panel.at[step * kLanes + kLane][first_vector + i];
      THRUD_UNROLL
      for (int row = 0; row < kRows; ++row) {
        lows[row][i] = Isa::add_dot_product<kLane>(left[row].lows[step], right, lows[row][i]);
        highs[row][i] = Isa::add_dot_product<kLane>(left[row].highs[step], right, highs[row][i]);
      }
    }
    if constexpr (kLane + 1 < kLanes) add<kLane + 1>(left, panel, step, first_vector);
  }
};

template <int kRows>
THRUD_INLINE void add_register_tile(const Operand<Bytes>* left, const Panel<Bytes>& panel,
                                    int first_vector, Strip* out, Lookahead& ahead) {
  for (int first = first_vector; first < first_vector + Isa::kProductVectors;
       first += kByteVectors) {
    if (first % (kStripVectors / kPassFetches<Bytes>) == 0) ahead.fetch();
    ByteSums<kRows> sums;
    THRUD_PRAGMA(GCC unroll 1)
    for (int step = 0; step < kDepth<Bytes> / kLanes; ++step) sums.add(left, panel, step, first);
    THRUD_UNROLL
    for (int row = 0; row < kRows; ++row) {
      THRUD_UNROLL
      for (int i = 0; i < kByteVectors; ++i) {
        const Ints sum = sums.highs[row][i] * 256 + sums.lows[row][i];
        Floats& total = out[row].at[first + i];
        total =
            Isa::multiply_add(__builtin_convertvector(sum, Floats), splat(left[row].unit), total);
      }
    }
  }
}

}  // namespace thrud::cpu::THRUD_SET

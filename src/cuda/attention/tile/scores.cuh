// A warp's scores for one tile: its 16 tokens x all the query rows.
#pragma once

#include "cuda/attention/common/anchor.cuh"
#include "cuda/attention/common/queries.cuh"

namespace thrud::cuda {

// A lane has kRows / 4 query rows, here called columns, and two tokens of each, called halves.
THRUD_DEVICE int element_of(int column, int half) { return column / 2 * 4 + half * 2 + column % 2; }
THRUD_DEVICE int row_of_column(int column) { return accumulator_column(element_of(column, 0)); }

// Reduces each column over the 8 lanes that share it, and has one of them call store(row, result).
// Lanes split the columns between them as they go, which takes a third of the shuffles.
template <int kDistance = 4, int kCount, class Combine, class Store>
THRUD_DEVICE void reduce_columns(const float (&x)[kCount], const Combine& combine,
                                 const Store& store, int first = 0, bool stores = true) {
  if constexpr (kDistance == ptx::kWarpSize) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int column = first + i;
      if (stores) store((column & ~1) * 4 + (column & 1) + accumulator_column(0), x[i]);
    }
  } else {
    constexpr int kGiven = kCount % 2 == 0 ? kCount / 2 : 0;
    const bool upper = (ptx::here(threadIdx.x) & kDistance) != 0;
    float kept[kCount - kGiven];
#pragma unroll
    for (int i = 0; i < kCount - kGiven; ++i) {
      const float low = x[i];
      const float high = x[i + kGiven];
      kept[i] = combine(upper ? high : low,
                        __shfl_xor_sync(ptx::kAllLanes, upper ? low : high, kDistance));
    }
    reduce_columns<2 * kDistance>(kept, combine, store, upper ? first + kGiven : first,
                                  stores && (kGiven > 0 || !upper));
  }
}

// A score is its product times its key's scale, which the softmax multiplies in at no cost.
template <class Codec, int kRows>
struct TileScores {
  static constexpr int kColumns = kRows / 4;

  float products[kRows / 2];
  float key_scales[2];
  float value_scales[2];

  THRUD_DEVICE float& at(int column, int half) { return products[element_of(column, half)]; }
  [[nodiscard]] THRUD_DEVICE float at(int column, int half) const {
    return products[element_of(column, half)];
  }

  THRUD_DEVICE void read_scales(SharedAddress key_block, float shared_factor) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float2 scales{1, 1};
      if constexpr (Codec::kPacked) scales = Codec::scales(key_block, accumulator_row(2 * half));
      key_scales[half] = scales.x * shared_factor;
      value_scales[half] = scales.y;
    }
  }

  THRUD_DEVICE void apply_row_factors(const ScoreMap* maps) {
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) products[i] *= maps[accumulator_column(i)].factor;
  }

  // Replaces each score by change(score, i), where i is its place in the accumulator.
  template <class Change>
  THRUD_DEVICE void change_each(const Change& change) {
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      products[i] = change(__fmul_rn(products[i], key_scales[i / 2 % 2]), i);
    }
    key_scales[0] = key_scales[1] = 1;
  }

  // So that a product can be made to stand for any score.
  THRUD_DEVICE void make_key_scales_positive() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (key_scales[half] > 0) continue;
#pragma unroll
      for (int column = 0; column < kColumns; ++column) at(column, half) *= key_scales[half];
      key_scales[half] = 1;
    }
  }

  // By selection, since bytes that nobody sees may decode to NaN. `own` is the position of the
  // lane's first token, and sees(visible, position) tests one.
  template <class Sees>
  THRUD_DEVICE void mask(const Visible* rows, const Visible& by_any, int own, const Sees& sees) {
    if constexpr (Codec::kPacked) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (!sees(by_any, own + 8 * half)) key_scales[half] = value_scales[half] = 1;
      }
      make_key_scales_positive();
    }
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      if (!sees(rows[accumulator_column(i)], own + i / 2 % 2 * 8)) products[i] = -INFINITY;
    }
  }
};

}  // namespace thrud::cuda

// The running softmax of the long-chunk kernel. Query rows are the accumulator's rows here, so a
// lane has 16 tokens of each of two, and four lanes have a row to themselves.
//
// Instructions are the limit. So while a row's anchor is small enough for one float to hold it
// well, its scores are made with the anchor already taken off, at no cost.
#pragma once

#include "cuda/attention/common/anchor.cuh"
#include "cuda/attention/common/queries.cuh"

namespace thrud::cuda {

template <class Codec>
class ChunkSoftmax {
 public:
  using Scores = float[kTileTokens / 2];
  using Weights = Fragment[kTileTokens / 16];

  // `maps` begins at the warp's first row.
  THRUD_DEVICE void scale(Scores& scores, const Scores& products, const ScoreMap* maps,
                          const float* key_scales, float softcap) const {
#pragma unroll
    for (int i = 0; i < kTileTokens / 2; ++i) {
      const ScoreMap map = maps[accumulator_row(i)];
      const float product = Codec::kPacked ? products[i] * for_token(key_scales, i) : products[i];
      scores[i] = fmaf(product, map.factor,
                       (Codec::kPacked ? map.offset : 0) - taken_off(row_of(i), softcap));
    }
    if (softcap == 0) return;
#pragma unroll
    for (float& score : scores) score = capped(score, softcap);
  }

  // `seen` begins at the warp's first row.
  THRUD_DEVICE static void mask(Scores& scores, int first_position, const Range* seen) {
#pragma unroll
    for (int i = 0; i < kTileTokens / 2; ++i) {
      const Range range = seen[accumulator_row(i)];
      const int position = first_position + accumulator_column(i);
      if (position < range.begin || position >= range.end) scores[i] = -INFINITY;
    }
  }

  // Makes the tile's weights, rescaling `output` first if an anchor of this warp must move.
  template <int kSize>
  THRUD_DEVICE void update(const Scores& scores, float (&output)[kSize], const float* value_scales,
                           float softcap, Weights& weights) {
    float terms[2];
    Anchor rest[2] = {left_on(0, softcap), left_on(1, softcap)};
    const Passed passed = all_taken_off_ ? weigh<false>(scores, rest, value_scales, weights, terms)
                                         : weigh<true>(scores, rest, value_scales, weights, terms);
    if (__any_sync(ptx::kAllLanes, passed.rows[0] || passed.rows[1]) != 0) {
      asm volatile("" ::: "memory");  // Reload the scales: keeping them for this would spill.
      move_anchor<0>(scores, output, value_scales, passed.rows[0], softcap, rest[0]);
      move_anchor<1>(scores, output, value_scales, passed.rows[1], softcap, rest[1]);
      all_taken_off_ =
          __all_sync(ptx::kAllLanes, is_small(0, softcap) && is_small(1, softcap)) != 0;
      weigh<true>(scores, rest, value_scales, weights, terms);
    }
    sums_[0] += terms[0];
    sums_[1] += terms[1];
  }

  [[nodiscard]] THRUD_DEVICE float total(int row) const {
    const float pair = sums_[row] + __shfl_xor_sync(ptx::kAllLanes, sums_[row], 1);
    return pair + __shfl_xor_sync(ptx::kAllLanes, pair, 2);
  }

  [[nodiscard]] THRUD_DEVICE const Anchor& anchor(int row) const { return anchors_[row]; }

 private:
  struct Passed {
    bool rows[2];
  };

  THRUD_DEVICE static int row_of(int i) { return i / 2 % 2; }

  // A softcap needs the scores as they are.
  [[nodiscard]] THRUD_DEVICE bool is_small(int row, float softcap) const {
    return fabsf(anchors_[row].score) < (softcap == 0 ? 512.0F : 0.0F);
  }

  [[nodiscard]] THRUD_DEVICE float taken_off(int row, float softcap) const {
    return is_small(row, softcap) ? anchors_[row].score + anchors_[row].shift : 0;
  }

  [[nodiscard]] THRUD_DEVICE Anchor left_on(int row, float softcap) const {
    const bool small = is_small(row, softcap);
    return {small ? 0 : anchors_[row].score, small ? 0 : anchors_[row].shift};
  }

  THRUD_DEVICE static float for_token(const float* scales, int i) {
    const float2 pair = *reinterpret_cast<const float2*>(scales + accumulator_column(i - i % 2));
    return i % 2 == 0 ? pair.x : pair.y;
  }

  // Finds the rows with a weight past the limit. Looking at the rounded weights takes half the
  // instructions. A term too large for the denominator can hide behind a value scale of 0, so the
  // sums are checked too.
  template <bool kAnyRest>
  THRUD_DEVICE static Passed weigh(const Scores& scores, const Anchor (&rest)[2],
                                   const float* value_scales, Weights& weights, float (&terms)[2]) {
    uint32_t heaviest[2] = {};
    terms[0] = terms[1] = 0;
#pragma unroll
    for (int i = 0; i < kTileTokens / 2; i += 2) {
      const int row = row_of(i);
      const auto term_of = [&](float score) {
        return ptx::exp2_fast(kAnyRest ? rest[row].exponent(score) : score);
      };
      const float2 term{term_of(scores[i]), term_of(scores[i + 1])};
      const uint32_t pair = Codec::kPacked
                                ? ptx::pack(Codec::kType, term.x * for_token(value_scales, i),
                                            term.y * for_token(value_scales, i + 1))
                                : ptx::pack(Codec::kType, term.x, term.y);
      weights[i / 8].x[i / 2 % 4] = pair;
      terms[row] += term.x + term.y;
      if constexpr (Codec::kPacked) heaviest[row] = ptx::max_of_fp16_pairs(heaviest[row], pair);
    }
    constexpr float kLimit = 1 << static_cast<int>(kWeightLimit);
    const auto passed = [&](int row) {
      const float2 weight = ptx::unpack(Dtype::kFp16, heaviest[row]);
      return Codec::kPacked ? fmaxf(fmaxf(weight.x, weight.y), terms[row] * 0x1p-70F) > kLimit
                            : terms[row] > kLimit;
    };
    return {{passed(0), passed(1)}};
  }

  // Only if one of the row's own lanes `passed`, so that no row's bits depend on another's.
  template <int kRow, int kSize>
  THRUD_DEVICE void move_anchor(const Scores& scores, float (&output)[kSize],
                                const float* value_scales, bool passed, float softcap,
                                Anchor& rest) {
    Anchor best{-INFINITY, 0};
#pragma unroll
    for (int i = 0; i < kTileTokens / 2; ++i) {
      if (row_of(i) != kRow) continue;
      const float shift = Codec::kPacked ? log_value_scale(for_token(value_scales, i)) : 0;
      best = Anchor::heavier<Codec::kPacked>(best, {scores[i], shift});
    }
    best = Anchor::heavier<Codec::kPacked>(best, best.shuffled(1));
    best = Anchor::heavier<Codec::kPacked>(best, best.shuffled(2));
    const bool moves =
        (__ballot_sync(ptx::kAllLanes, passed) >> (ptx::lane_index() & ~3) & 15) != 0;

    // A sum passes the limit before any one of its terms need.
    const float factor = rest.follow(best, moves ? kLift : INFINITY);
    if (moves) anchors_[kRow] = {rest.score + taken_off(kRow, softcap), rest.shift};
    sums_[kRow] *= factor;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (row_of(i) == kRow) output[i] *= factor;
    }
  }

  Anchor anchors_[2] = {Anchor::none(), Anchor::none()};
  float sums_[2] = {};
  bool all_taken_off_ = false;  // In the whole warp.
};

}  // namespace thrud::cuda

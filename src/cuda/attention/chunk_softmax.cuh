// The running softmax of the long-chunk kernel. Query rows are the accumulator's rows here, so a
// lane has 16 tokens of each of two, and four lanes have a row to themselves.
//
// Instructions are the limit. So while all of a warp's anchors are small enough for one float to
// hold each well, scores are made with the anchor already taken off, at no cost.
#pragma once

#include "cuda/attention/anchor.cuh"
#include "cuda/attention/queries.cuh"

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
      scores[i] =
          fmaf(product, map.factor, (Codec::kPacked ? map.offset : 0) - taken_off(row_of(i)));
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
  THRUD_DEVICE void update(Scores& scores, float (&output)[kSize], const float* value_scales,
                           float softcap, Weights& weights) {
    float terms[2];
    const bool passed = relative_ ? weigh<true>(scores, value_scales, weights, terms)
                                  : weigh<false>(scores, value_scales, weights, terms);
    if (__any_sync(ptx::kAllLanes, passed) != 0) {
      asm volatile("" ::: "memory");  // Reload the scales: keeping them for this would spill.
#pragma unroll
      for (int i = 0; i < kTileTokens / 2; ++i) scores[i] += taken_off(row_of(i));
      move_anchors(scores, output, value_scales);
      const bool small = fmaxf(fabsf(anchors_[0].score), fabsf(anchors_[1].score)) < kSmallAnchor;
      relative_ = __all_sync(ptx::kAllLanes, small && softcap == 0) != 0;
      weigh<false>(scores, value_scales, weights, terms);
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
  static constexpr float kSmallAnchor = 512;

  THRUD_DEVICE static int row_of(int i) { return i / 2 % 2; }

  [[nodiscard]] THRUD_DEVICE float taken_off(int row) const {
    return relative_ ? anchors_[row].score + anchors_[row].shift : 0;
  }

  THRUD_DEVICE static float for_token(const float* scales, int i) {
    const float2 pair = *reinterpret_cast<const float2*>(scales + accumulator_column(i - i % 2));
    return i % 2 == 0 ? pair.x : pair.y;
  }

  // True if a weight is past the limit. Looking at the rounded weights takes half the instructions;
  // a term too large for the denominator can hide behind a value scale of 0, so the sums are
  // checked.
  template <bool kRelative>
  THRUD_DEVICE bool weigh(const Scores& scores, const float* value_scales, Weights& weights,
                          float (&terms)[2]) const {
    uint32_t heaviest = 0;
    terms[0] = terms[1] = 0;
#pragma unroll
    for (int i = 0; i < kTileTokens / 2; i += 2) {
      const auto term_of = [&](float score) {
        return ptx::exp2_fast(kRelative ? score : anchors_[row_of(i)].exponent(score));
      };
      const float2 term{term_of(scores[i]), term_of(scores[i + 1])};
      const uint32_t pair = Codec::kPacked
                                ? ptx::pack(Codec::kType, term.x * for_token(value_scales, i),
                                            term.y * for_token(value_scales, i + 1))
                                : ptx::pack(Codec::kType, term.x, term.y);
      weights[i / 8].x[i / 2 % 4] = pair;
      terms[row_of(i)] += term.x + term.y;
      if constexpr (Codec::kPacked) heaviest = ptx::max_of_fp16_pairs(heaviest, pair);
    }
    constexpr float kLimit = 1 << static_cast<int>(kWeightLimit);
    const float sum = fmaxf(terms[0], terms[1]);
    if constexpr (!Codec::kPacked) return sum > kLimit;
    const float2 weight = ptx::unpack(Dtype::kFp16, heaviest);
    return fmaxf(weight.x, weight.y) > kLimit || sum > kLimit * 0x1p70F;
  }

  template <int kSize>
  THRUD_DEVICE void move_anchors(const Scores& scores, float (&output)[kSize],
                                 const float* value_scales) {
    const auto heavier = [](const Anchor& a, const Anchor& b) {
      return Anchor::heavier<Codec::kPacked>(a, b);
    };
    Anchor best[2] = {{-INFINITY, 0}, {-INFINITY, 0}};
#pragma unroll
    for (int i = 0; i < kTileTokens / 2; ++i) {
      Anchor& own = best[row_of(i)];
      own = heavier(own,
                    {scores[i], Codec::kPacked ? log_value_scale(for_token(value_scales, i)) : 0});
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      best[row] = heavier(best[row], best[row].shuffled(1));
      best[row] = heavier(best[row], best[row].shuffled(2));
      // A lower limit than the one that brought us here, so that the next tile does not do so
      // again.
      const float factor = anchors_[row].follow(best[row], kLift + 2);
      sums_[row] *= factor;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        if (row_of(i) == row) output[i] *= factor;
      }
    }
  }

  Anchor anchors_[2] = {Anchor::none(), Anchor::none()};
  float sums_[2] = {};
  bool relative_ = false;
};

}  // namespace thrud::cuda

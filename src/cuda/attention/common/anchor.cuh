// The arithmetic of the running softmax, in log2 units.
//
// A token's weight in the MMA is its softmax weight times its value scale, and must fit fp16. So a
// row measures weights against an anchor: a token whose product was the largest when it was met.
// The anchor moves only when another token passes it by 2^8, which few tiles do. It follows the
// row's own scores alone, so no row's bits depend on another's.
#pragma once

#include <cfloat>

#include "cuda/ptx/math.cuh"

namespace thrud::cuda {

// The anchor's own weight is 2^kLift, so that far smaller ones survive in fp16.
inline constexpr float kLift = 7;
inline constexpr float kWeightLimit = 15;

// A token with zeros for values still counts in the denominator, which must not overflow.
inline constexpr float kLeastValueScale = 0x1p-64F;
THRUD_DEVICE float log_value_scale(float scale) { return fmaxf(ptx::log2_fast(scale), -64.0F); }

// The two parts stay apart, since a large score would absorb the other.
struct alignas(8) Anchor {
  float score;
  float shift;  // log2 of the token's value scale, less kLift.

  THRUD_DEVICE static Anchor none() { return {-FLT_MAX, 0}; }

  // log2 of a token's term in the denominator.
  [[nodiscard]] THRUD_DEVICE float exponent(float token_score) const {
    return __fsub_rn(token_score, score) - shift;
  }

  // log2 of this anchor's weight over the other's.
  [[nodiscard]] THRUD_DEVICE float over(const Anchor& other) const {
    return (score - other.score) + (shift - other.shift);
  }

  // The same for either order of the two. Without value scales, only the scores count.
  template <bool kScaled>
  THRUD_DEVICE static Anchor heavier(const Anchor& a, const Anchor& b) {
    if constexpr (!kScaled) return {fmaxf(a.score, b.score), 0};
    const float lead = b.over(a);
    const bool second = (lead == 0 ? b.score - a.score : lead) > 0;
    return {second ? b.score : a.score, second ? b.shift : a.shift};
  }

  [[nodiscard]] THRUD_DEVICE Anchor shuffled(int distance) const {
    return {__shfl_xor_sync(ptx::kAllLanes, score, distance),
            __shfl_xor_sync(ptx::kAllLanes, shift, distance)};
  }

  // Moves to `token`, a score and its log_value_scale(), if its weight is past 2^limit. Returns
  // what the sums so far must be multiplied by.
  THRUD_DEVICE float follow(const Anchor& token, float limit) {
    if (!(exponent(token.score) + token.shift > limit)) return 1;
    const Anchor previous = *this;
    *this = {token.score, token.shift - kLift};
    return ptx::exp2_fast(previous.over(*this));
  }
};

// A softmax denominator, sum * 2^top.
struct alignas(8) Denominator {
  float top;
  float sum;

  THRUD_DEVICE static Denominator empty() { return {-FLT_MAX, 0}; }

  // From terms measured against an anchor.
  THRUD_DEVICE static Denominator of(const Anchor& anchor, float terms) {
    if (terms == 0) return empty();
    const float rest = anchor.shift + ptx::log2_fast(terms);
    const float top = anchor.score + rest;
    return {top, ptx::exp2_fast((anchor.score - top) + rest)};
  }

  // With `offset` added to every score.
  [[nodiscard]] THRUD_DEVICE Denominator raised_by(float offset) const {
    return {fmaxf(top + offset, -FLT_MAX), sum};
  }

  [[nodiscard]] THRUD_DEVICE float against(float other_top) const {
    return sum * ptx::exp2_fast(top - other_top);
  }
};

THRUD_DEVICE float capped(float score, float softcap) {
  const float cap = softcap * kLog2E;
  return cap * tanhf(__fdividef(score, cap));
}

}  // namespace thrud::cuda

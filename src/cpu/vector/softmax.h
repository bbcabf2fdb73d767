// One row's running softmax.
#pragma once

#include "cpu/vector/product.h"
#include "cpu/vector/tile.h"

namespace thrud::cpu::THRUD_SET {

THRUD_INLINE void multiply(Strip& strip, const Strip& factors) {
  THRUD_UNROLL
  for (int i = 0; i < kStripVectors; ++i) strip.at[i] *= factors.at[i];
}

THRUD_INLINE void fill_hidden(Strip& strip, uint64_t mask, float filler) {
  if (mask == kWholeTile) return;
  THRUD_UNROLL
  for (int i = 0; i < kStripVectors; ++i) {
    strip.at[i] = select(mask >> (i * kLanes), strip.at[i], splat(filler));
  }
}

THRUD_INLINE void cap_logits(Strip& logits, float shift, float softcap) {
  THRUD_UNROLL
  for (Floats& x : logits.at) x = softcap * hyperbolic_tangent((x + shift) / softcap);
}

// ALiBi. `ahead` is the tile's first position less the row's own.
THRUD_INLINE void add_distance_bias(Strip& logits, int ahead, float slope) {
  THRUD_UNROLL
  for (int i = 0; i < kStripVectors; ++i) {
    const Ints offsets = as<Ints>(lane_numbers()) + (ahead + i * kLanes);
    logits.at[i] -= slope * __builtin_convertvector(larger(offsets, -offsets), Floats);
  }
}

struct Softmax {
  // Finite, so that a hidden logit less the top is never NaN.
  static constexpr float kNoTop = std::numeric_limits<float>::lowest();

  // The top moves only when a logit passes it by this much, which soon becomes rare.
  static constexpr float kSlack = 5;

  Floats sums;
  float top;

  // Turns logits into weights. Returns what the row's earlier weights must be multiplied by.
  THRUD_INLINE float update(Strip& logits) {
    Floats largest = splat(top);
    THRUD_UNROLL
    for (const Floats x : logits.at) largest = larger(x, largest);
    float decay = 1;
    if (Isa::any_greater(largest, splat(top + kSlack))) [[unlikely]] {
      const float new_top = largest_lane(largest)[0];
      decay = exponential(splat(top - new_top))[0];
      sums *= decay;
      top = new_top;
    }
    Floats sum{};
    THRUD_UNROLL
    for (Floats& x : logits.at) {
      x = exponential(x - top);
      sum += x;
    }
    sums += sum;
    return decay;
  }
};

}  // namespace thrud::cpu::THRUD_SET

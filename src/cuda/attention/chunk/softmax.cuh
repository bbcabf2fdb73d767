// The running softmax of the long-chunk kernel. Query rows are the accumulator's rows here, so a
// lane has a quarter of the tokens of each of two, and four lanes have a row to themselves.
//
// Instructions are the limit. So while a row's anchor is small enough for one float to hold it
// well, its scores are made with the anchor already taken off, at no cost. And for a packed cache,
// rows of ordinary size share one factor, which the keys' scales take in. A score is then one
// multiply-add.
#pragma once

#include "cuda/attention/common/anchor.cuh"
#include "cuda/attention/common/queries.cuh"

namespace thrud::cuda {

// Where a token's scale lies among the 16 of its block. A lane's four are neighbours.
THRUD_DEVICE int scale_place(int token) { return token % 8 / 2 * 4 + token / 8 * 2 + token % 2; }

// In shared memory, since the products take nearly all the registers.
struct alignas(16) ChunkRow {
  ScoreMap map;  // For a packed cache, its factor is what shared_factor() lacks.
  Anchor anchor;

  // A softcap needs the scores as they are.
  [[nodiscard]] THRUD_DEVICE bool has_small_anchor(float softcap) const {
    return fabsf(anchor.score) < (softcap == 0 ? 512.0F : 0.0F);
  }

  [[nodiscard]] THRUD_DEVICE float taken_off(bool small) const {
    return small ? anchor.score + anchor.shift : 0;
  }

  [[nodiscard]] THRUD_DEVICE Anchor left_on(bool small) const {
    return {small ? 0 : anchor.score, small ? 0 : anchor.shift};
  }
};

// What turns a span's products into weights. The arrays are in shared memory.
struct SpanInputs {
  const float* key_scales;
  const float* value_scales;
  bool masked;  // Whether any row misses any of its tokens.
};

template <class Codec, int kTokens>
class ChunkSoftmax {
 public:
  static constexpr int kScores = kTokens / 2;
  using Scores = float[kScores];
  using Weights = Fragment[kTokens / 16];

  // `rows` begins at the warp's first.
  THRUD_DEVICE ChunkSoftmax(ChunkRow* rows, float softcap)
      : rows_(rows + accumulator_row(0)),
        softcap_(softcap),
        all_share_factor_(!Codec::kPacked ||
                          in_all_lanes(own_row(0).map.factor == 1 && own_row(1).map.factor == 1)) {}

  // Makes a span's weights from its products, rescaling `output` first if an anchor of this warp
  // must move. seen_by(row) gives the tokens of the span that one of the warp's rows sees.
  template <int kSize, class SeenBy>
  THRUD_DEVICE void update(Scores& scores, const SpanInputs& span, const SeenBy& seen_by,
                           float (&output)[kSize], Weights& weights) {
    const bool usual = ptx::uniform(all_taken_off_ && all_share_factor_ && !span.masked);
    Totals totals{};
    if (usual) {
      // With no branch between these two, the exponentials overlap the other arithmetic.
      scale<true>(scores, span.key_scales);
      totals = weigh<true>(scores, {}, span.value_scales, weights);
      if (!totals.any_passed()) return add(totals);
    } else {
      find_unusual_scores(scores, span, seen_by);
    }
    add(weigh_in_full(scores, span.value_scales, totals, usual, output, weights));
  }

  [[nodiscard]] THRUD_DEVICE float total(int row) const {
    const float pair = sums_[row] + __shfl_xor_sync(ptx::kAllLanes, sums_[row], 1);
    return pair + __shfl_xor_sync(ptx::kAllLanes, pair, 2);
  }

 private:
  // Of the lane's two rows.
  struct Totals {
    float terms[2];
    bool passed[2];  // Whether a weight is past the limit.

    [[nodiscard]] THRUD_DEVICE bool any_passed() const {
      return __any_sync(ptx::kAllLanes, passed[0] || passed[1]) != 0;
    }
  };

  THRUD_DEVICE void add(const Totals& totals) {
    sums_[0] += totals.terms[0];
    sums_[1] += totals.terms[1];
  }

  THRUD_DEVICE static bool in_all_lanes(bool holds) {
    return __all_sync(ptx::kAllLanes, holds) != 0;
  }

  // Makes the compiler read shared memory again. Keeping the scales for a rare path would spill.
  THRUD_DEVICE static void forget_loads() { asm volatile("" ::: "memory"); }

  THRUD_DEVICE static int row_of(int i) { return i / 2 % 2; }

  [[nodiscard]] THRUD_DEVICE ChunkRow& own_row(int row) const { return rows_[8 * row]; }

  [[nodiscard]] THRUD_DEVICE Anchor left_on(int row) const {
    return own_row(row).left_on(own_row(row).has_small_anchor(softcap_));
  }

  THRUD_DEVICE static float for_token(const float* scales, int i) {
    const float4 four = reinterpret_cast<const float4*>(scales)[i / 8 * 4 + ptx::lane_index() % 4];
    const float2 pair = i / 4 % 2 == 0 ? float2{four.x, four.y} : float2{four.z, four.w};
    return i % 2 == 0 ? pair.x : pair.y;
  }

  template <bool kAllSmall>
  THRUD_DEVICE void scale(Scores& scores, const float* key_scales) const {
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const ChunkRow row = own_row(row_of(i));
      const float taken_off = row.taken_off(kAllSmall || row.has_small_anchor(softcap_));
      scores[i] = Codec::kPacked
                      ? fmaf(scores[i], for_token(key_scales, i), row.map.offset - taken_off)
                      : fmaf(scores[i], row.map.factor, -taken_off);
    }
  }

  template <class SeenBy>
  THRUD_DEVICE void find_unusual_scores(Scores& scores, const SpanInputs& span,
                                        const SeenBy& seen_by) const {
    if (!all_share_factor_) {
#pragma unroll
      for (int i = 0; i < kScores; ++i) scores[i] *= own_row(row_of(i)).map.factor;
    }
    scale<false>(scores, span.key_scales);
    if (softcap_ != 0) cap(scores);
    if (span.masked) mask(scores, seen_by);
  }

  THRUD_DEVICE void cap(Scores& scores) const {
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      if (i % 8 == 0) __syncwarp();  // Or the compiler starts so many at once that they spill.
      scores[i] = capped(scores[i], softcap_);
    }
  }

  template <class SeenBy>
  THRUD_DEVICE static void mask(Scores& scores, const SeenBy& seen_by) {
    const Range seen[2] = {seen_by(accumulator_row(0)), seen_by(accumulator_row(2))};
    const int first = accumulator_column(0);
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      const Range& range = seen[row_of(i)];
      const int distance = i / 4 * 8 + i % 2;  // From the lane's first token.
      if (distance < range.begin - first || distance >= range.end - first) scores[i] = -INFINITY;
    }
  }

  // Weighs scores of any size, and does so again if anchors have to move. `must_move` says that
  // `totals` has found so already. It is a loop so that the weights have one more source, not two,
  // which would cost the usual path a copy of each.
  template <int kSize>
  THRUD_DEVICE Totals weigh_in_full(const Scores& scores, const float* value_scales, Totals totals,
                                    bool must_move, float (&output)[kSize], Weights& weights) {
    forget_loads();
    Anchor rest[2] = {left_on(0), left_on(1)};
#pragma unroll 1
    for (;; must_move = true) {
      forget_loads();
      if (must_move) {
        rest[0] = move_anchor<0>(scores, output, value_scales, totals.passed[0]);
        rest[1] = move_anchor<1>(scores, output, value_scales, totals.passed[1]);
        all_taken_off_ = in_all_lanes(own_row(0).has_small_anchor(softcap_) &&
                                      own_row(1).has_small_anchor(softcap_));
      }
      totals = weigh<false>(scores, rest, value_scales, weights);
      if (must_move || !totals.any_passed()) return totals;
    }
  }

  // `rest` is what is still to be taken off each row's scores. Looking for the limit in the rounded
  // weights takes half the instructions. A term too large for the denominator can hide behind a
  // value scale of 0, so the sums are checked too.
  template <bool kNoRest>
  THRUD_DEVICE static Totals weigh(const Scores& scores, const Anchor (&rest)[2],
                                   const float* value_scales, Weights& weights) {
    float terms[2] = {-0.0F, -0.0F};  // Adding to -0 needs no instruction.
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      const int row = row_of(i);
      const auto term_of = [&](float score) {
        return ptx::exp2_fast(kNoRest ? score : rest[row].exponent(score));
      };
      const float2 term{term_of(scores[i]), term_of(scores[i + 1])};
      const uint32_t pair = Codec::kPacked
                                ? ptx::pack(Codec::kType, term.x * for_token(value_scales, i),
                                            term.y * for_token(value_scales, i + 1))
                                : ptx::pack(Codec::kType, term.x, term.y);
      weights[i / 8].x[i / 2 % 4] = pair;
      terms[row] += term.x + term.y;
    }
    constexpr float kLimit = 1 << static_cast<int>(kWeightLimit);
    const auto passed = [&](int row) {
      return (Codec::kPacked ? fmaxf(heaviest(weights, row), terms[row] * 0x1p-70F) : terms[row]) >
             kLimit;
    };
    return {{terms[0], terms[1]}, {passed(0), passed(1)}};
  }

  THRUD_DEVICE static float heaviest(const Weights& weights, int row) {
    uint32_t pair = 0;
#pragma unroll
    for (const Fragment& block : weights) {
      pair = ptx::max_of_fp16_pairs(ptx::max_of_fp16_pairs(pair, block.x[row]), block.x[row + 2]);
    }
    const float2 both = ptx::unpack(Dtype::kFp16, pair);
    return fmaxf(both.x, both.y);
  }

  // Only if one of the row's own lanes `passed`, so that no row's bits depend on another's. Returns
  // what is then still to be taken off the scores.
  template <int kRow, int kSize>
  THRUD_DEVICE Anchor move_anchor(const Scores& scores, float (&output)[kSize],
                                  const float* value_scales, bool passed) {
    Anchor best{-INFINITY, 0};
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      if (row_of(i) != kRow) continue;
      const float shift = Codec::kPacked ? log_value_scale(for_token(value_scales, i)) : 0;
      best = Anchor::heavier<Codec::kPacked>(best, {scores[i], shift});
    }
    best = Anchor::heavier<Codec::kPacked>(best, best.shuffled(1));
    best = Anchor::heavier<Codec::kPacked>(best, best.shuffled(2));
    const bool moves =
        (__ballot_sync(ptx::kAllLanes, passed) >> (ptx::lane_index() & ~3) & 15) != 0;

    const ChunkRow row = own_row(kRow);
    const bool small = row.has_small_anchor(softcap_);
    Anchor rest = row.left_on(small);

    // A sum passes the limit before any one of its terms need.
    const float factor = rest.follow(best, moves ? kLift : INFINITY);
    __syncwarp();
    if (moves && ptx::lane_index() % 4 == 0) {
      own_row(kRow).anchor = {rest.score + row.taken_off(small), rest.shift};
    }
    __syncwarp();
    sums_[kRow] *= factor;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (row_of(i) == kRow) output[i] *= factor;
    }
    return rest;
  }

  ChunkRow* rows_;  // From the lane's first on.
  float softcap_;
  bool all_share_factor_;
  float sums_[2] = {};
  bool all_taken_off_ = false;  // In the whole warp.
};

}  // namespace thrud::cuda

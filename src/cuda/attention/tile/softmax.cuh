// The running softmax of the tile kernel, at five instructions a score: a multiply-add that takes
// off the anchor, an exponential, a sum, the value's scale, and half each of a rounding and a
// maximum. A row is spread over the whole warpgroup, so what is known of it is in shared memory.
//
// An anchor is one number here, which holds a large score too coarsely. Rows whose scores pass
// kHugeScore therefore have a base, which is taken off them first.
#pragma once

#include "cuda/attention/tile/scores.cuh"

namespace thrud::cuda {

template <int kRows>
struct RowTable {
  alignas(16) Visible visible[kRows];
  alignas(16) float from_warps[kRows][kTileBlocks];
  alignas(16) ScoreMap maps[kRows];  // A team uses those of its first member.
  alignas(16) float anchors[kRows];
  alignas(16) float bases[kRows];
  alignas(16) float factors[kRows];
  alignas(16) uint32_t peaks[kRows];  // The bits of each row's largest output.
  alignas(16) float units[kRows];

  // A barrier must follow. Rows past the piece's copy its last row's mask.
  THRUD_DEVICE void reset(const AttentionProblem& problem, const Piece& piece) {
    const int row = Warpgroup::fresh_thread();
    if (row >= kRows) return;
    anchors[row] = Anchor::none().score;
    bases[row] = 0;
    peaks[row] = 0;
    of_warps(row) = {};
    const RowPlace place = place_of(problem, piece, lesser(row, piece.rows - 1));
    visible[row] = visible_to(problem, piece.request, place.token);
  }

  THRUD_DEVICE float4& of_warps(int row) { return *reinterpret_cast<float4*>(from_warps[row]); }

  // Each warp leaves its part of each column. A barrier must follow.
  template <class Combine>
  THRUD_DEVICE void gather(const float (&columns)[kRows / 4], const Combine& combine) {
    const int warp = Warpgroup::fresh_thread() / ptx::kWarpSize;
    reduce_columns(columns, combine, [&](int row, float x) { from_warps[row][warp] = x; });
  }

  [[nodiscard]] THRUD_DEVICE Anchor anchor(int row) const {
    return bases[row] == 0 ? Anchor{anchors[row], 0} : Anchor{bases[row], anchors[row]};
  }
};

// If kHoldsAnchors, a lane keeps a copy of its columns' anchors in registers.
template <class Codec, int kRows, bool kHoldsAnchors>
class Softmax {
 public:
  using Scores = TileScores<Codec, kRows>;
  using Accumulator = float[kRows / 2];
  static constexpr int kColumns = kRows / 4;

  THRUD_DEVICE explicit Softmax(RowTable<kRows>& table) : table_(table) {}

  // Writes the tile's weights as the MMA's shared operand, rescaling `output` first if an anchor
  // must move. It ends with a barrier.
  template <class Mma, int kSlices>
  THRUD_DEVICE void update(Scores& scores, Accumulator (&output)[kSlices], SharedAddress weights) {
    float terms[kColumns];
#pragma unroll 1
    for (bool moves = state_ != State::kUsual;; moves = true) {
      if (__builtin_expect(static_cast<int>(moves), 0) != 0) move_anchors(scores, output);
      const bool heavy = weigh(scores, weights, terms);
      Mma::publish_operand();
      if (!Warpgroup::any(heavy) || moves) break;
    }
#pragma unroll
    for (int column = 0; column < kColumns; ++column) sums_[column] += terms[column];
  }

  // Leaves each warp's part of each denominator in the table. A barrier must follow.
  THRUD_DEVICE void share_sums() {
    table_.gather(sums_, [](float a, float b) { return a + b; });
  }

 private:
  enum class State : int { kUsual, kFirstTile, kHasBases };

  static constexpr float kHugeScore = 0x1p20F;

  // More than an anchor can lie from its token's score.
  static constexpr float kFar = 256;

  // Well under 2^kWeightLimit, so that rounding cannot hide a token that moves its row's anchor.
  // Whether it does must not depend on other rows.
  static constexpr float kHeavy = 0x1.6p14F;

  [[nodiscard]] THRUD_DEVICE float anchor(int column) const {
    return kHoldsAnchors ? anchors_[column] : table_.anchors[row_of_column(column)];
  }

  // True if a weight may be past the limit.
  THRUD_DEVICE bool weigh(const Scores& scores, SharedAddress weights,
                          float (&terms)[kColumns]) const {
    constexpr Dtype kType = Codec::kType;
    uint32_t pairs[kRows / 8][2];
    uint32_t heaviest = 0;
#pragma unroll
    for (int column = 0; column < kColumns; column += 2) {
      float2 term[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto term_of = [&](int own) {
          return ptx::exp2_fast(fmaf(scores.at(own, half), scores.key_scales[half], -anchor(own)));
        };
        term[half] = {term_of(column), term_of(column + 1)};
        const float scale = Codec::kPacked ? scores.value_scales[half] : 1;
        const uint32_t pair = ptx::pack(kType, term[half].x * scale, term[half].y * scale);
        pairs[column / 2][half] = pair;
        heaviest = kType == Dtype::kBf16 ? ptx::max_of_bf16_pairs(heaviest, pair)
                                         : ptx::max_of_fp16_pairs(heaviest, pair);
        // bf16 is coarse enough that the denominator should sum what was really multiplied.
        if constexpr (kType == Dtype::kBf16) term[half] = ptx::unpack(kType, pair);
      }
      terms[column] = term[0].x + term[1].x;
      terms[column + 1] = term[0].y + term[1].y;
    }
    // Last, since the loads of the anchors could not move ahead of these stores.
    weights += Operand<kRows>::offset(0, 2 * Warpgroup::warp());
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      ptx::store_columns(weights + i * 128, 16, Operand<kRows>::kChunkBytes, pairs[i]);
    }
    // A tiny value scale can hide a term that is too large for the denominator.
    const bool hides =
        Codec::kPacked && fminf(scores.value_scales[0], scores.value_scales[1]) < kLeastValueScale;
    const float2 both = ptx::unpack(kType, heaviest);
    return fmaxf(both.x, both.y) > kHeavy || hides;
  }

  // Has one thread for each row call decide(row, top), where top is the greatest over its tokens of
  // the score plus that token's `lifts`. True if any call was.
  template <class Decide>
  THRUD_DEVICE bool with_row_tops(const Scores& scores, const float (&lifts)[2],
                                  const Decide& decide) {
    float tops[kColumns];
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      tops[column] = fmaxf(fmaf(scores.at(column, 0), scores.key_scales[0], lifts[0]),
                           fmaf(scores.at(column, 1), scores.key_scales[1], lifts[1]));
    }
    table_.gather(tops, [](float a, float b) { return fmaxf(a, b); });
    Warpgroup::sync();
    bool vote = false;
    if (const int row = Warpgroup::fresh_thread(); row < kRows) {
      const float4 four = table_.of_warps(row);
      vote = decide(row, fmaxf(fmaxf(four.x, four.y), fmaxf(four.z, four.w)));
    }
    return Warpgroup::any(vote);
  }

  template <int kSlices>
  THRUD_DEVICE void move_anchors(Scores& scores, Accumulator (&output)[kSlices]) {
    const auto lift = [&](int half) {
      return (Codec::kPacked ? log_value_scale(scores.value_scales[half]) : 0) - kLift;
    };
#pragma unroll 1
    for (;; state_ = State::kHasBases) {
      const bool has_bases = state_ == State::kHasBases;
      rarely_if<Path::kMainLoop>(has_bases, [&] { take_off_bases(scores); });
      const bool needs_base = with_row_tops(scores, {lift(0), lift(1)}, [&](int row, float top) {
        const float anchor = table_.anchors[row];
        const bool passed = top - anchor > kWeightLimit - kLift;
        const bool waits = passed && !has_bases && fabsf(top) >= kHugeScore - kFar;
        const float moved = passed && !waits ? top : anchor;
        table_.anchors[row] = moved;
        table_.factors[row] = ptx::exp2_fast(anchor - moved);
        return waits;
      });
      rarely_if<Path::kMainLoop>(state_ != State::kFirstTile, [&] { rescale(output); });
      if (!needs_base) break;
    }
    if (state_ == State::kFirstTile) state_ = State::kUsual;
    if constexpr (kHoldsAnchors) {
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        anchors_[column] = table_.anchors[row_of_column(column)];
      }
    }
  }

  template <int kSlices>
  THRUD_DEVICE void rescale(Accumulator (&output)[kSlices]) {
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const float factor = table_.factors[row_of_column(column)];
      sums_[column] *= factor;
#pragma unroll
      for (Accumulator& slice : output) {
        slice[element_of(column, 0)] *= factor;
        slice[element_of(column, 1)] *= factor;
      }
    }
  }

  // A base is its row's largest score so far. Rows that have none keep every bit.
  THRUD_DEVICE void take_off_bases(Scores& scores) {
    scores.make_key_scales_positive();
    with_row_tops(scores, {0, 0}, [&](int row, float top) {
      const float base = table_.bases[row];
      const float anchor = table_.anchors[row];
      const float next = fabsf(top) >= kHugeScore ? top : 0;
      if (top > (base == 0 ? anchor + kFar : base)) {
        table_.bases[row] = next;
        table_.anchors[row] = fmaxf(anchor + (base - next), Anchor::none().score);
      }
      return false;
    });
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const float base = table_.bases[accumulator_column(i)];
      const float scale = scores.key_scales[i / 2 % 2];
      const float rest = __fsub_rn(__fmul_rn(scores.products[i], scale), base);
      if (base != 0) scores.products[i] = __fdividef(rest, scale);
    }
  }

  RowTable<kRows>& table_;
  State state_ = State::kFirstTile;
  float sums_[kColumns] = {};
  float anchors_[kColumns] = {};
};

}  // namespace thrud::cuda

// The running softmax of the tile kernel. A warp's scores are its 16 tokens x all the query rows,
// so a row is spread over the whole warpgroup, and what is known about it lives in shared memory.
#pragma once

#include "cuda/attention/common/queries.cuh"
#include "cuda/attention/tile/partials.cuh"

namespace thrud::cuda {

// Where a finished row goes. In a piece of several, row.token is its place among the partials.
struct alignas(16) Destination {
  uint8_t* address;
  OutputRow row;
};

template <int kRows>
struct RowTable {
  Destination destinations[kRows];
  alignas(16) ScoreMap maps[kRows];
  alignas(16) Anchor anchors[kRows];
  alignas(16) Visible visible[kRows];
  alignas(16) Anchor from_warps[kRows][kTileBlocks];
  alignas(16) float factors[kRows];

  // After Softmax::share_sums().
  [[nodiscard]] THRUD_DEVICE float terms(int row) const {
    const Anchor* parts = from_warps[row];
    return (parts[0].score + parts[1].score) + (parts[2].score + parts[3].score);
  }

  // A barrier must follow. Rows past the piece's copy its last row's mask.
  THRUD_DEVICE void reset(const AttentionProblem& problem, const Piece& piece,
                          const Partials& partials, int partial_channels) {
    const int row = Warpgroup::thread();
    if (row >= kRows) return;
    anchors[row] = Anchor::none();
    const RowPlace place = place_of(problem, piece, lesser(row, piece.rows - 1));
    visible[row] = visible_to(problem, piece.request, place.token);
    if (piece.count == 1) {
      const OutputRow target{piece.request.first_token + place.token, place.head};
      destinations[row] = {target.address(problem), target};
    } else {
      const int partial = piece.partial_row(piece.index) + row;
      float4* address = partials.outputs + int64_t{partial} * (partial_channels / 4);
      destinations[row] = {reinterpret_cast<uint8_t*>(address), {partial, 0}};
    }
  }
};

template <class Codec, int kRows>
class Softmax {
 public:
  using Scores = float[kRows / 2];

  THRUD_DEVICE explicit Softmax(RowTable<kRows>& table) : table_(table) {}

  // From the MMA's products to scores. Takes the tokens' scales from the block of keys.
  THRUD_DEVICE void scale(Scores& scores, SharedAddress key_block, float softcap) {
    float key_scales[2] = {1, 1};
    if constexpr (Codec::kPacked) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float2 scales = Codec::scales(key_block, accumulator_row(2 * half));
        key_scales[half] = scales.x;
        value_scales_[half] = scales.y;
      }
    }
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      const ScoreMap map = table_.maps[accumulator_column(i)];
      scores[i] = Codec::kPacked ? fmaf(scores[i] * key_scales[i / 2 % 2], map.factor, map.offset)
                                 : __fmul_rn(scores[i], map.factor);
    }
    if (softcap == 0) return;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) scores[i] = capped(scores[i], softcap);
  }

  // By selection, since bytes that nobody sees may decode to NaN.
  THRUD_DEVICE void mask(Scores& scores, int first_position, int step_start,
                         const Visible& by_any) {
    const int own = first_position + accumulator_row(0);
    const auto sees = [&](const Visible& visible, int half) {
      return visible.contains(own + 8 * half, step_start);
    };
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      if (!sees(table_.visible[accumulator_column(i)], i / 2 % 2)) scores[i] = -INFINITY;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (Codec::kPacked && !sees(by_any, half)) value_scales_[half] = 0;
    }
  }

  // Writes the tile's weights as the MMA's shared operand, rescaling `output` first if an anchor
  // must move. It ends with a barrier.
  template <class Mma, int kSlices>
  THRUD_DEVICE void update(const Scores& scores, Scores (&output)[kSlices], SharedAddress weights,
                           bool first_tile) {
    float terms[kRows / 4];
    bool moving = first_tile;
    if (!first_tile) {
      const bool passed = weigh(scores, weights, terms);
      Mma::publish_operand();
      moving = Warpgroup::any(passed);
    }
    if (__builtin_expect(moving, 0) != 0) {
      move_anchors(scores, output);
      weigh(scores, weights, terms);
      Mma::publish_operand();
      Warpgroup::sync();
    }
#pragma unroll
    for (int column = 0; column < kRows / 4; ++column) sums_[column] += terms[column];
  }

  // Leaves each warp's part of each denominator in the table. A barrier must follow.
  THRUD_DEVICE void share_sums() {
    reduce_columns<4>(
        sums_,
        [](float own, float sent, int distance) {
          return own + __shfl_xor_sync(ptx::kAllLanes, sent, distance);
        },
        [&](int column, float sum) { own_entry(column).score = sum; });
  }

 private:
  // A lane has kRows / 4 query rows, here called columns, and two tokens of each.
  THRUD_DEVICE static int element(int column, int half) {
    return column / 2 * 4 + half * 2 + column % 2;
  }

  // Reduces each column over the 8 lanes that share it. Lanes split the columns between them as
  // they go, which takes a third of the shuffles. combine(own, sent, distance) must be commutative.
  template <int kDistance, class T, int kCount, class Combine, class Store>
  THRUD_DEVICE static void reduce_columns(const T (&x)[kCount], const Combine& combine,
                                          const Store& store, int first = 0, bool stores = true) {
    if constexpr (kDistance == ptx::kWarpSize) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (stores) store(first + i, x[i]);
      }
    } else {
      constexpr int kGiven = kCount % 2 == 0 ? kCount / 2 : 0;
      const bool upper = (ptx::lane_index() & kDistance) != 0;
      T kept[kCount - kGiven];
#pragma unroll
      for (int i = 0; i < kCount - kGiven; ++i) {
        const T low = x[i];
        const T high = x[i + kGiven];
        kept[i] = combine(upper ? T{high} : T{low}, upper ? T{low} : T{high}, kDistance);
      }
      reduce_columns<2 * kDistance>(kept, combine, store, upper ? first + kGiven : first,
                                    stores && (kGiven > 0 || !upper));
    }
  }

  THRUD_DEVICE Anchor& own_entry(int column) {
    return table_
        .from_warps[column / 2 * 8 + column % 2 + accumulator_column(0)][Warpgroup::warp()];
  }

  [[nodiscard]] THRUD_DEVICE float log_scale(int half) const {
    return Codec::kPacked ? log_value_scale(value_scales_[half]) : 0;
  }

  THRUD_DEVICE static Anchor heavier(const Anchor& a, const Anchor& b) {
    return Anchor::heavier<Codec::kPacked>(a, b);
  }

  // True if a weight is past the limit, and so of no use.
  THRUD_DEVICE bool weigh(const Scores& scores, SharedAddress weights,
                          float (&terms)[kRows / 4]) const {
    float highest[2] = {-INFINITY, -INFINITY};
    uint32_t all_pairs[kRows / 8][2];
#pragma unroll
    for (int column = 0; column < kRows / 4; column += 2) {
      const Anchor* anchors = table_.anchors + accumulator_column(element(column, 0));
      uint32_t (&pairs)[2] = all_pairs[column / 2];
      float2 term[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float x = anchors[0].exponent(scores[element(column, half)]);
        const float y = anchors[1].exponent(scores[element(column + 1, half)]);
        highest[half] = fmaxf(highest[half], fmaxf(x, y));
        term[half] = {ptx::exp2_fast(x), ptx::exp2_fast(y)};
        const float scale = Codec::kPacked ? value_scales_[half] : 1;
        pairs[half] = ptx::pack(Codec::kType, term[half].x * scale, term[half].y * scale);
        // bf16 is coarse enough that the denominator should sum what was really multiplied.
        if constexpr (Codec::kType == Dtype::kBf16)
          term[half] = ptx::unpack(Dtype::kBf16, pairs[half]);
      }
      terms[column] = term[0].x + term[1].x;
      terms[column + 1] = term[0].y + term[1].y;
    }
    // Last, since the loads of the anchors could not move ahead of these stores.
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) store_weights(weights, 8 * i, all_pairs[i]);
    return fmaxf(highest[0] + log_scale(0), highest[1] + log_scale(1)) > kWeightLimit;
  }

  // The warp's 16 tokens for query rows [row, row + 8).
  THRUD_DEVICE static void store_weights(SharedAddress weights, int row,
                                         const uint32_t (&pairs)[2]) {
    const int lane = ptx::lane_index();
    const int chunk = 2 * Warpgroup::warp();
    if constexpr (ptx::kHasStoreMatrix) {
      ptx::store_matrices_transposed(
          weights + Operand<kRows>::offset(row + lane % 8, chunk + lane / 8 % 2), pairs[0],
          pairs[1]);
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ptx::store_shared(weights + Operand<kRows>::offset(row, chunk + half) + 4 * lane,
                          ptx::transpose_matrix(pairs[half]));
      }
    }
  }

  template <int kSlices>
  THRUD_DEVICE void move_anchors(const Scores& scores, Scores (&output)[kSlices]) {
    Anchor best[kRows / 4];
#pragma unroll
    for (int column = 0; column < kRows / 4; ++column) {
      best[column] = heavier({scores[element(column, 0)], log_scale(0)},
                             {scores[element(column, 1)], log_scale(1)});
    }
    reduce_columns<4>(
        best,
        [](const Anchor& own, const Anchor& sent, int distance) {
          return heavier(own, sent.shuffled(distance));
        },
        [&](int column, const Anchor& anchor) { own_entry(column) = anchor; });
    Warpgroup::sync();
    if (const int row = Warpgroup::thread(); row < kRows) {
      const Anchor* four = table_.from_warps[row];
      table_.factors[row] = table_.anchors[row].follow(
          heavier(heavier(four[0], four[1]), heavier(four[2], four[3])), kWeightLimit);
    }
    Warpgroup::sync();
#pragma unroll
    for (int column = 0; column < kRows / 4; ++column) {
      const float factor = table_.factors[accumulator_column(element(column, 0))];
      sums_[column] *= factor;
#pragma unroll
      for (Scores& slice : output) {
        slice[element(column, 0)] *= factor;
        slice[element(column, 1)] *= factor;
      }
    }
  }

  RowTable<kRows>& table_;
  float sums_[kRows / 4] = {};
  float value_scales_[2] = {};
};

}  // namespace thrud::cuda

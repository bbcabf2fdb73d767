// Turns a piece's rows of q into the MMA's shared operand.
#pragma once

#include "cuda/attention/backends.cuh"
#include "cuda/attention/view.cuh"
#include "cuda/row.cuh"

namespace thrud::cuda {

// A row's score in log2 units is product * factor + offset.
struct alignas(8) ScoreMap {
  float factor;
  float offset;
};

// kThreads neighbouring threads make one operand of kRows rows. Rows past the piece's are 0.
template <class Codec, int kDim, int kRows, int kThreads>
class Queries {
 public:
  // Starts the first loads.
  THRUD_DEVICE Queries(const AttentionProblem& problem, const Piece& piece)
      : problem_(problem), piece_(piece), next_(load(first_row())) {
    if constexpr (Codec::kPacked) {
      offset_ = Row::calibration(problem.cache.key_offset, piece.head, 0);
      gain_ = Row::calibration(problem.cache.key_gain, piece.head, 1);
    }
    key_scale_ = problem.cache.keys.scale(piece.head);
  }

  THRUD_DEVICE void store(SharedAddress operand, ScoreMap* maps) {
    if constexpr (Codec::kPacked) gain_.apply_signs();
#pragma unroll 1
    for (int done = 0; done < kRows; done += kRowsAtOnce) {
      const int row = done + first_row();
      RawSlice raw = next_;
      if constexpr (kRows > kRowsAtOnce) next_ = load(row + kRowsAtOnce);
      ScoreMap map{1, 0};
      if constexpr (!Codec::kSixteenBit) map = convert(raw);
      if (kRows % kRowsAtOnce != 0 && row >= kRows) continue;
      const int chunk = Row::first_channel() / 8;
      ptx::store_shared(operand + Operand<kRows>::offset(row, chunk), raw.half(0));
      ptx::store_shared(operand + Operand<kRows>::offset(row, chunk + 1), raw.half(1));
      const float scale = problem_.scale * kLog2E;
      if (chunk == 0) maps[row] = {map.factor * key_scale_ * scale, map.offset * scale};
    }
  }

 private:
  using Row = RowSlice<kDim>;
  static constexpr int kRowsAtOnce = kThreads / Row::kLanes;

  THRUD_DEVICE static int first_row() { return ptx::thread_index() % kThreads / Row::kLanes; }

  [[nodiscard]] THRUD_DEVICE RawSlice load(int row) const {
    if (row >= piece_.rows) return {};
    const RowPlace place = place_of(problem_, piece_, row);
    return load_slice(problem_.q.row(piece_.request.first_token + place.token, place.head),
                      Row::first_channel());
  }

  // Applies the key transform's inverse, and a power of two that brings the row into fp16's range.
  THRUD_DEVICE ScoreMap convert(RawSlice& raw) const {
    Row row = Row::widened(raw, problem_.q.dtype);
    float offset = 0;
    if constexpr (Codec::kPacked) {
      offset = row.dot(offset_);
#pragma unroll
      for (int i = 0; i < kSliceChannels; ++i) row.x[i] *= gain_.x[i];
      row.apply_hadamard();
    }
    constexpr int kTop = 10;  // The largest channel lands in [2^10, 2^11).
    const int exponent = clamped(bits_as<int>(row.largest_magnitude()) >> 23 & 0xFF, 24, 254);
    const auto up = bits_as<float>((254 + kTop - exponent) << 23);
#pragma unroll
    for (int word = 0; word < kSliceChannels / 2; ++word) {
      const int pair = Codec::pair_in_word(word);
      raw.pairs[word] = ptx::pack(Dtype::kFp16, row.x[2 * pair] * up, row.x[2 * pair + 1] * up);
    }
    return {bits_as<float>((exponent - kTop) << 23) * Codec::kUnit, offset};
  }

  const AttentionProblem& problem_;
  const Piece& piece_;
  RawSlice next_;
  Row offset_;
  Row gain_;
  float key_scale_;
};

}  // namespace thrud::cuda

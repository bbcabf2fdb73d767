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
  THRUD_DEVICE Queries(const AttentionProblem& problem, const Piece& piece)
      : problem_(problem), piece_(piece) {}

  // These come in this order, prefetch() being optional. They are apart so that other work can fill
  // the waits between them.
  THRUD_DEVICE void locate() { locate(0); }

  THRUD_DEVICE void prefetch() const {
    if (sources_[0] != nullptr) ptx::prefetch_line(sources_[0] + 2 * Row::first_channel());
    if constexpr (Codec::kPacked) {
      const float* array = own_row() == 0 ? problem_.cache.key_gain : problem_.cache.key_offset;
      const int channel = piece_.head * kDim + Row::first_channel();
      if (own_row() < 2 && array != nullptr) ptx::prefetch_line(array + channel);
    }
  }

  THRUD_DEVICE void start_loads() {
    load();
    if constexpr (Codec::kPacked) {
      offset_ = Row::calibration(problem_.cache.key_offset, piece_.head, 0);
      gain_ = Row::calibration(problem_.cache.key_gain, piece_.head, 1);
    }
    key_scale_ = problem_.cache.keys.scale(piece_.head);
  }

  THRUD_DEVICE void store(SharedAddress operand, ScoreMap* maps) {
    if constexpr (Codec::kPacked) gain_.apply_signs();
    const float scale = problem_.scale * kLog2E;
    const int chunk = Row::first_channel() / 8;
#pragma unroll 1
    for (int done = 0; done < kRows; done += kRowsInPass) {
      RawSlice raw[kTogether];
      ScoreMap map[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) raw[i] = loaded_[i];
      if (done + kRowsInPass < kRows) {
        locate(done + kRowsInPass);
        load();
      }
#pragma unroll
      for (int i = 0; i < kTogether; ++i)
        map[i] = Codec::kSixteenBit ? ScoreMap{1, 0} : convert(raw[i]);
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int row = done + i * kRowsAcross + own_row();
        if (kRows % kRowsInPass != 0 && row >= kRows) continue;
        ptx::store_shared(operand + Operand<kRows>::offset(row, chunk), raw[i].half(0));
        ptx::store_shared(operand + Operand<kRows>::offset(row, chunk + 1), raw[i].half(1));
        if (chunk == 0) maps[row] = {map[i].factor * key_scale_ * scale, map[i].offset * scale};
      }
    }
  }

 private:
  using Row = RowSlice<kDim>;
  static constexpr int kRowsAcross = kThreads / Row::kLanes;

  // A lone warp idles between dependent instructions, so it works on two rows at once.
  static constexpr int kTogether =
      kRows % (2 * kRowsAcross) == 0 && kDim * kRows > 128 * 32 ? 2 : 1;
  static constexpr int kRowsInPass = kTogether * kRowsAcross;

  THRUD_DEVICE static int own_row() { return ptx::thread_index() % kThreads / Row::kLanes; }

  THRUD_DEVICE void locate(int first_row) {
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      const int row = first_row + i * kRowsAcross + own_row();
      const RowPlace place = place_of(problem_, piece_, row);
      const int token = piece_.request.first_token + place.token;
      sources_[i] = row < piece_.rows ? problem_.q.row(token, place.head) : nullptr;
    }
  }

  THRUD_DEVICE void load() {
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      loaded_[i] =
          sources_[i] == nullptr ? RawSlice{} : load_slice(sources_[i], Row::first_channel());
    }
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
  const uint8_t* sources_[kTogether] = {};
  RawSlice loaded_[kTogether];
  Row offset_;
  Row gain_;
  float key_scale_;
};

}  // namespace thrud::cuda

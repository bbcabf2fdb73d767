// Turns a piece's rows of q into the MMA's shared operand.
#pragma once

#include "cuda/attention/common/backends.cuh"
#include "cuda/attention/common/team.cuh"
#include "cuda/attention/common/view.cuh"
#include "cuda/row.cuh"

namespace thrud::cuda {

// A row's score in log2 units is product * factor + offset.
struct alignas(8) ScoreMap {
  float factor;
  float offset;
};

// Each row is multiplied by a power of two, which puts its largest channel in [2^10, 2^11). Where
// rows share a factor, those that fp16 holds as well with kSharedPower all take that instead.
enum class RowFactors : bool { kOwn, kShared };
inline constexpr int kSharedPower = 5;

// A team makes one operand of kRows rows, its members taking passes in turn. Rows past the piece's
// are 0.
template <class T, int kRows, class Layout, RowFactors kFactors = RowFactors::kOwn>
class Queries {
 public:
  THRUD_DEVICE Queries(const AttentionProblem& problem, const Piece& piece, const Team& team)
      : problem_(problem), piece_(piece), team_(team) {}

  // These come in this order, prefetch() being optional. They are apart so that other work can fill
  // the waits between them.
  THRUD_DEVICE void locate() {
#pragma unroll
    for (int i = 0; i < kAhead; ++i) sources_[i] = source_of(first_row() + i * step());
  }

  THRUD_DEVICE void prefetch() const {
    for (const uint8_t* source : sources_) {
      if (source != nullptr && has_channels())
        ptx::prefetch_line(source + 2 * Row::first_channel());
    }
    if constexpr (Codec::kPacked) {
      const float* array = own_row() == 0 ? problem_.cache.key_gain : problem_.cache.key_offset;
      const int channel = piece_.head * dim() + Row::first_channel();
      if (own_row() < 2 && array != nullptr && has_channels()) ptx::prefetch_line(array + channel);
    }
  }

  THRUD_DEVICE void start_loads() {
    if (first_row() >= kRows) return;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) loaded_[i] = load(sources_[i]);
    if constexpr (Codec::kPacked) {
      offset_ = calibration(problem_.cache.key_offset, 0);
      gain_ = calibration(problem_.cache.key_gain, 1);
    }
    key_scale_ = problem_.cache.keys.scale(piece_.head);
  }

  // Calls keep(row, map) once for each row.
  template <class Keep>
  THRUD_DEVICE void store(SharedAddress operand, const Keep& keep) {
    if (first_row() >= kRows) return;
    if constexpr (Codec::kPacked) gain_.apply_signs();
    const float scale = problem_.scale * kLog2E;
    const int chunk = Row::first_channel() / 8;
    const int rows_in_step = step();
#pragma unroll 1
    for (int row = first_row(); row < kRows; row += rows_in_step) {
      Raw raw = loaded_[0];
#pragma unroll
      for (int i = 1; i < kAhead; ++i) loaded_[i - 1] = loaded_[i];
      if (const int later = row + kAhead * rows_in_step; kAhead < kPasses && later < kRows) {
        loaded_[kAhead - 1] = load(source_of(later));
      }
      ScoreMap map{1, 0};
      if (!Codec::kSixteenBit && __any_sync(ptx::kAllLanes, row < piece_.rows) != 0)
        map = convert(raw);
#pragma unroll
      for (int i = 0; i < kChannels / 8; ++i) {
        if (Row::first_channel() < kDim)
          ptx::store_shared(operand + Layout::offset(row, chunk + i), raw.half(i));
      }
      if (chunk == 0) keep(row, ScoreMap{map.factor * key_scale_ * scale, map.offset * scale});
    }
  }

 private:
  using Codec = cuda::Codec<T>;
  static constexpr int kDim = T::kKeyDim;

  // Few rows are spread over more lanes, which is less work for each. All tiles of a back end
  // spread them alike, to give the same bits.
  static constexpr int kChannels =
      Codec::kPacked && kRows < kNarrowestWgmmaTile && ptx::kHasWgmma && kDim <= 256 ? 8 : 16;
  using Row = RowSlice<kDim, kChannels>;
  using Raw = RawChannels<kChannels>;
  static constexpr int kRowsInPass = kWarpgroupThreads / Row::kLanes;
  static constexpr int kPasses = ceil_div(kRows, kRowsInPass);
  static_assert(kRows % (ptx::kWarpSize / Row::kLanes) == 0, "a warp's rows must end together");

  // Passes that are loaded at the start: later loads queue behind the cache's.
  static constexpr int kAhead = lesser(kPasses, 3);

  THRUD_DEVICE static int own_row() { return Warpgroup::fresh_thread() / Row::kLanes; }
  [[nodiscard]] THRUD_DEVICE int first_row() const {
    return team_.member * kRowsInPass + own_row();
  }
  [[nodiscard]] THRUD_DEVICE int step() const { return team_.size * kRowsInPass; }

  [[nodiscard]] THRUD_DEVICE const uint8_t* source_of(int row) const {
    const RowPlace place = place_of(problem_, piece_, row);
    const int token = piece_.request.first_token + place.token;
    return row < piece_.rows ? problem_.q.row(token, place.head) : nullptr;
  }

  [[nodiscard]] THRUD_DEVICE int dim() const { return T::kGeneral ? problem_.q.dim : kDim; }

  // Lanes past the end of a narrow head have zeros.
  [[nodiscard]] THRUD_DEVICE bool has_channels() const { return Row::first_channel() < dim(); }

  [[nodiscard]] THRUD_DEVICE Row calibration(const float* array, float absent) const {
    return Row::calibration(has_channels() ? array : nullptr, piece_.head, dim(), absent);
  }

  [[nodiscard]] THRUD_DEVICE Raw load(const uint8_t* source) const {
    return source == nullptr || !has_channels()
               ? Raw{}
               : load_slice<kChannels>(source, Row::first_channel());
  }

  // Applies the key transform's inverse, and a power of two that brings the row into fp16's range.
  THRUD_DEVICE ScoreMap convert(Raw& raw) const {
    Row row = Row::widened(raw, problem_.q.dtype);
    float offset = 0;
    if constexpr (Codec::kPacked) {
      offset = row.dot(offset_);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) row.x[i] *= gain_.x[i];
      row.apply_hadamard();
    }
    constexpr int kTop = 10;  // The largest channel lands in [2^10, 2^11).
    const float largest = row.largest_magnitude();
    int exponent = clamped(bits_as<int>(largest) >> 23 & 0xFF, 24, 254);
    if constexpr (kFactors == RowFactors::kShared) {
      // From 2^-4 up, fp16's subnormals are still finer than its rounding of the large channels.
      const float raised = largest * (1 << kSharedPower);
      if (raised == 0 || (raised >= 0x1p-4F && raised < 0x1p15F))
        exponent = 127 + kTop - kSharedPower;
    }
    const auto up = bits_as<float>((254 + kTop - exponent) << 23);
#pragma unroll
    for (int word = 0; word < kChannels / 2; ++word) {
      const int pair = Codec::pair_in_word(word);
      raw.pairs[word] = ptx::pack(Dtype::kFp16, row.x[2 * pair] * up, row.x[2 * pair + 1] * up);
    }
    return {bits_as<float>((exponent - kTop) << 23) * Codec::kUnit, offset};
  }

  const AttentionProblem& problem_;
  const Piece& piece_;
  const Team& team_;
  const uint8_t* sources_[kAhead] = {};

  // Left undefined on some path, these would count as live all the way round the kernel's loop.
  Raw loaded_[kAhead] = {};
  Row offset_{};
  Row gain_{};
  float key_scale_ = 0;
};

}  // namespace thrud::cuda

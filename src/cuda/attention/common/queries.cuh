// Turns a piece's rows of q into the MMA's shared operand. In log2 units,
//
//   score = product x the key's scale x shared_factor() x the row's factor + the row's offset
//
// A row's factor is 1 unless the row or the call's scale is of unusual size, so most scores need
// only one multiplication. A softmax does not depend on the offset.
#pragma once

#include "cuda/attention/common/backends.cuh"
#include "cuda/attention/common/packets.cuh"
#include "cuda/attention/common/team.cuh"
#include "cuda/attention/common/view.cuh"
#include "cuda/row.cuh"

namespace thrud::cuda {

struct alignas(8) ScoreMap {
  float factor;
  float offset;
};

// A row that becomes fp16 is multiplied by 2^kUsualPower, if that puts its largest channel in
// [2^kLeastPower, 2^kTopPower). Any other gets a power of two that puts it just under the top.
inline constexpr int kUsualPower = 2;
inline constexpr int kLeastPower = -6;
inline constexpr int kTopPower = 10;

// The part of a scale that is shared. The limits keep its product with a key's scale in range.
THRUD_DEVICE float shared_part(float scale) { return clamped(fabsf(scale), 0x1p-30F, 0x1p30F); }

// The scale that all the keys of a head have.
template <class T>
THRUD_DEVICE float key_scale(const AttentionProblem& problem, const Piece& piece) {
  return T::kFormat == Format::kFp8 ? problem.cache.keys.scale(piece.head) : 1;
}

template <class Codec>
THRUD_DEVICE float shared_factor(const AttentionProblem& problem, float key_scale = 1) {
  constexpr float kUnit = Codec::kSixteenBit ? 1 : Codec::kUnit / (1 << kUsualPower);
  return shared_part(problem.scale) * (kLog2E * kUnit) * shared_part(key_scale);
}

// A team makes one operand of kRows rows, its members taking passes in turn. Each lane copies its
// packets to where they belong, and converts them there. Rows past the piece's are 0.
template <class T, int kRows, class Layout>
class Queries {
 public:
  THRUD_DEVICE Queries(const AttentionProblem& problem, const Piece& piece, const Team& team,
                       SharedAddress operand)
      : problem_(problem), piece_(piece), team_(team), operand_(operand) {}

  // These come in this order, prefetch() and find_offsets() being optional. They are apart so that
  // other work can fill the waits between them.
  THRUD_DEVICE void locate() {
    // The last member is the likeliest to have no tile to start on, so it takes the first pass.
    first_row_ =
        (team_.size - 1 - team_.member) * kRowsInPass + Warpgroup::fresh_thread() / Row::kLanes;
    step_ = team_.size * kRowsInPass;
    source_ = source_of(first_row_ + Warpgroup::fresh_thread() % Row::kLanes * step_);
  }

  THRUD_DEVICE void prefetch() const {
    ptx::prefetch_line(source_);
    if (Codec::kPacked && first_row_ == 0) {
      if (const float* gain = calibration(problem_.cache.key_gain, 0)) ptx::prefetch_line(gain);
    }
  }

  // Whether this warp has any to load and convert.
  [[nodiscard]] THRUD_DEVICE bool has_rows() const { return ptx::uniform(first_row_ < kRows); }

  THRUD_DEVICE void start_loads() {
    rarely_if(
        !problem_.q.is_aligned_to(kCopyBytes), [&] { load_unaligned(); }, [&] { start_copies(); });
    ptx::mark_copies();
    if constexpr (Codec::kPacked) {
#pragma unroll
      for (int i = 0; i < Row::kPackets; ++i) {
        gains_[i] = Packet::loaded(calibration(problem_.cache.key_gain, i), 1);
      }
    }
    key_scale_ = key_scale<T>(problem_, piece_);
  }

  // Waits for them, and calls keep(row, factor) for each row.
  template <class Keep>
  THRUD_DEVICE void convert(const Keep& keep) {
    const Rotation<kDim> rotation;
    if constexpr (Codec::kPacked) {
#pragma unroll
      for (int i = 0; i < Row::kPackets; ++i)
        gains_[i] *= Rotation<kDim>::signs(i, 1 << kUsualPower);
    }
    const float key_rest = unshared_part(key_scale_);
    const float scale_rest = unshared_part(problem_.scale);
    ptx::wait_for_marked_copies();
    int first = first_row_;
#pragma unroll 1
    for (; ptx::uniform(first < piece_.rows); first += kAtOnce * step_) {
      Row rows[kAtOnce];
      float factors[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int row = first + i * step_;
        factors[i] = Codec::kSixteenBit ? 1 : fit(rows[i], row < kRows ? row : first, rotation);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int row = first + i * step_;
        if (i > 0 && ptx::uniform(row >= kRows)) break;
        if constexpr (!Codec::kSixteenBit) store(rows[i], row);
        if (Row::channel(0) == 0) keep(row, factors[i] * key_rest * scale_rest);
      }
    }
#pragma unroll 1
    for (; first < kRows; first += step_) {
      if (Row::channel(0) == 0) keep(first, 1);
    }
  }

  // Calls keep(row, offset) for each row, from the lane that kept its factor, unless all are 0 or
  // nothing depends on them.
  template <class Keep>
  THRUD_DEVICE void find_offsets(const Keep& keep) const {
    static_assert(Codec::kPacked);
    const bool matter =
        problem_.lse != nullptr || problem_.sinks != nullptr || problem_.softcap != 0;
    rarely_if(matter && problem_.cache.key_offset != nullptr, [&] {
#pragma unroll 1
      for (int row = first_row_; marked<Path::kRare>(ptx::uniform(row < piece_.rows));
           row += step_) {
        const float offset = offset_of(row);
        if (Row::channel(0) == 0) keep(row, offset);
      }
    });
  }

 private:
  using Codec = cuda::Codec<T>;
  static constexpr int kDim = T::kKeyDim;
  using Row = PacketRow<kDim>;
  static constexpr int kRowsInPass = kWarpgroupThreads / Row::kLanes;
  static constexpr int kPasses = ceil_div(kRows, kRowsInPass);
  static_assert(kRows % (ptx::kWarpSize / Row::kLanes) == 0, "a warp's rows must end together");
  static_assert(kPasses <= Row::kLanes, "each of a row's lanes locates one pass");

  // A pass is a long chain of dependent instructions, so two take little longer than one. With
  // few passes that does not pay for fetching twice the code.
  static constexpr int kAtOnce = kPasses > 6 && Row::kPackets == 1 && !Codec::kSixteenBit ? 2 : 1;

  THRUD_DEVICE static float unshared_part(float scale) {
    return scale == shared_part(scale) ? 1 : __fdividef(scale, shared_part(scale));
  }

  [[nodiscard]] THRUD_DEVICE const uint8_t* source_of(int row) const {
    const RowPlace place = place_of(problem_, piece_, lesser(row, piece_.rows - 1));
    return problem_.q.row(piece_.request.first_token + place.token, place.head);
  }

  // Lanes past the end of a narrow head have zeros. Those past kDim have no place in the operand.
  [[nodiscard]] THRUD_DEVICE int dim() const { return T::kGeneral ? problem_.q.dim : kDim; }
  [[nodiscard]] THRUD_DEVICE bool has_channels(int packet) const {
    return T::kComplete || Row::channel(packet) < dim();
  }
  THRUD_DEVICE static bool has_place(int packet) {
    return kDim == Row::kWidth || Row::channel(packet) < kDim;
  }

  [[nodiscard]] THRUD_DEVICE SharedAddress place(int row, int packet) const {
    return operand_ + Layout::offset(row, Row::channel(packet) / kPacketChannels);
  }

  [[nodiscard]] THRUD_DEVICE const float* calibration(const float* array, int packet) const {
    if (array == nullptr || !has_channels(packet)) return nullptr;
    return array + piece_.head * dim() + Row::channel(packet);
  }

  [[nodiscard]] THRUD_DEVICE uint4 load(const uint8_t* source, int packet) const {
    if (!has_channels(packet)) return {};
    return load_slice<kPacketChannels>(source, Row::channel(packet)).half(0);
  }

  // Calls use(row, packet, the row's source) for each of the lane's packets.
  template <Path kPath, class Use>
  THRUD_DEVICE void for_each_source(const Use& use) const {
#pragma unroll 1
    for (int row = first_row_, pass = 0; marked<kPath>(ptx::uniform(row < kRows));
         row += step_, ++pass) {
      const auto* source = reinterpret_cast<const uint8_t*>(  // NOLINT(performance-no-int-to-ptr)
          __shfl_sync(ptx::kAllLanes, reinterpret_cast<uintptr_t>(source_), pass, Row::kLanes));
#pragma unroll
      for (int i = 0; i < Row::kPackets; ++i) {
        if (has_place(i)) use(row, i, source);
      }
    }
  }

  THRUD_DEVICE void start_copies() const {
    const int rows = piece_.rows;
    for_each_source<Path::kUsual>([&](int row, int packet, const uint8_t* source) {
      const bool exists = has_channels(packet) && row < rows;
      ptx::copy_16_async(place(row, packet), source + (exists ? 2 * Row::channel(packet) : 0),
                         exists ? kCopyBytes : 0);
    });
  }

  THRUD_DEVICE void load_unaligned() const {
    const int rows = piece_.rows;
    for_each_source<Path::kRare>([&](int row, int packet, const uint8_t* source) {
      ptx::store_shared(place(row, packet), row < rows ? load(source, packet) : uint4{});
    });
  }

  [[nodiscard]] THRUD_DEVICE float offset_of(int row) const {
    const uint8_t* source = source_of(row);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Row::kPackets; ++i) {
      const Packet q = Packet::widened(load(source, i), problem_.q.dtype);
      const Packet offset = Packet::loaded(calibration(problem_.cache.key_offset, i), 0);
#pragma unroll
      for (int c = 0; c < kPacketChannels; ++c) sum = fmaf(q.x[c], offset.x[c], sum);
    }
#pragma unroll
    for (int distance = 1; distance < Row::kLanes; distance *= 2) {
      sum += __shfl_xor_sync(ptx::kAllLanes, sum, distance);
    }
    return sum * (problem_.scale * kLog2E);
  }

  // Reads a row, brings it into fp16's range and applies the key transform's inverse. Returns what
  // undoes a power of two other than the usual one.
  THRUD_DEVICE float fit(Row& row, int index, const Rotation<kDim>& rotation) const {
#pragma unroll
    for (int i = 0; i < Row::kPackets; ++i) {
      const uint4 pairs = has_place(i) ? ptx::load_16_shared(place(index, i)) : uint4{};
      row.packets[i] = Packet::widened(pairs, problem_.q.dtype);
      if constexpr (Codec::kPacked) {
        row.packets[i] *= gains_[i];
      } else {
        row.packets[i] *= 1 << kUsualPower;
      }
    }
    const uint32_t largest = row.largest_bits();
    const int power = static_cast<int>(largest >> 23) - 127;
    const bool usual = largest == 0 || (power >= kLeastPower && power < kTopPower);
    const int excess = usual ? 0 : greater(power, -100) - (kTopPower - 1);
#pragma unroll
    for (Packet& packet : row.packets) packet *= power_of_two(-excess);
    if constexpr (Codec::kPacked) rotation.template transform<true>(row);
    return power_of_two(excess);
  }

  THRUD_DEVICE void store(const Row& row, int index) const {
    if constexpr (Codec::kInterleaved) __syncwarp();
#pragma unroll
    for (int i = 0; i < Row::kPackets; ++i) {
      const uint4 pairs = row.packets[i].narrowed(Dtype::kFp16);
      if constexpr (Codec::kInterleaved) {
        // Of 16 channels, the even pairs come first.
        const int chunk = Row::channel(i) / kPacketChannels;
        const SharedAddress even = operand_ + Layout::offset(index, chunk & ~1) + chunk % 2 * 8;
        ptx::store_shared(even, uint2{pairs.x, pairs.z});
        ptx::store_shared(even + Layout::kChunkBytes, uint2{pairs.y, pairs.w});
      } else if (has_place(i)) {
        ptx::store_shared(place(index, i), pairs);
      }
    }
  }

  const AttentionProblem& problem_;
  const Piece& piece_;
  const Team& team_;
  SharedAddress operand_;

  // Left undefined on some path, these would count as live all the way round the kernel's loop.
  int first_row_ = 0;
  int step_ = 0;
  const uint8_t* source_ = nullptr;  // Lane i of a row's has that of pass i.
  Packet gains_[Row::kPackets] = {};
  float key_scale_ = 1;
};

}  // namespace thrud::cuda

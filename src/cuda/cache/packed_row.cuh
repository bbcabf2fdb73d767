// One row of a packed cache, encoded by a warp.
//
// A decode step waits for the instructions of one lane, so a row is spread over all 32. Lane
// 8p + u has channels 8j + u for a run of j, which are neighbouring fields of word u
// (core/packed.h). So it stores its own bits, and nibbles never cross lanes.
#pragma once

#include "core/packed.h"
#include "cuda/row.cuh"

namespace thrud::cuda {

template <int kDim>
struct LaneFields {
  static constexpr int kCount = power_of_two_width(kDim) / ptx::kWarpSize;
  static constexpr int kChannelStride = 8;

  // The Hadamard transform treats all bits of a channel's number alike, so it fits this order too.
  using Row = RowSlice<kDim, kCount>;

  THRUD_DEVICE static int word() { return ptx::lane_index() % 8; }
  THRUD_DEVICE static int group() { return ptx::lane_index() / 8 * kCount / 8; }
  THRUD_DEVICE static int first_field() { return ptx::lane_index() / 8 * kCount % 8; }
  THRUD_DEVICE static int first_channel() {
    return group() * packed::kGroupChannels + first_field() * kChannelStride + word();
  }

  // The last quarter of the lanes are idle if kDim is no power of two.
  THRUD_DEVICE static bool is_idle() {
    return kCount * ptx::kWarpSize > kDim && first_channel() >= kDim;
  }
};

// In fixed point, which a warp adds up in one instruction. The total must be under 2^15.
THRUD_DEVICE float sum_over_warp(float part) {
  const uint32_t total = __reduce_add_sync(ptx::kAllLanes, __float2uint_rn(part * 0x1p17F));
  return static_cast<float>(total) * 0x1p-17F;
}

// Whether this warp's rank is the block's highest.
template <int kWarps>
THRUD_DEVICE bool wins_in_block(uint32_t rank) {
  __shared__ alignas(16) uint32_t ranks[kWarps];
  if (ptx::lane_index() == 0) ranks[ptx::warp_index()] = rank;
  __syncthreads();
  uint32_t highest = 0;
#pragma unroll
  for (const uint32_t other : ranks) highest = max(highest, other);
  return rank == highest;
}

template <class Code, int kDim>
class PackedRow {
 public:
  using Fields = LaneFields<kDim>;

  // Tries every kWarps-th candidate scale, from `first_candidate`.
  template <int kWarps>
  THRUD_DEVICE static PackedRow best_of(const typename Fields::Row& row, int first_candidate) {
    float own_largest = 0;
#pragma unroll
    for (const float x : row.x) own_largest = ptx::max_or_nan(own_largest, fabsf(x));
    const auto largest =
        bits_as<float>(__reduce_max_sync(ptx::kAllLanes, bits_as<uint32_t>(own_largest)));
    const float unit = packed::unit_of(largest);
    float shares[Fields::kCount];
    float squares = 0;
#pragma unroll
    for (int i = 0; i < Fields::kCount; ++i) {
      shares[i] = fabsf(row.x[i]) * unit;
      squares = fmaf(shares[i], shares[i], squares);
    }
    squares = sum_over_warp(squares);

    PackedRow best(shares, first_candidate);
#pragma unroll
    for (int later = kWarps; later < packed::kScaleCandidates; later += kWarps) {
      const PackedRow other(shares, first_candidate + later);
      if (other.rank_ > best.rank_) best = other;
    }
    best.scale_ = best.match_.scale(largest, squares);
#pragma unroll
    for (int i = 0; i < Fields::kCount; ++i) {
      if constexpr (Code::kChunks == 3) {
        best.signs_ = __funnelshift_l(bits_as<uint32_t>(row.x[i]), best.signs_, 1);
      } else {
        best.codes_[i] ^= (bits_as<int>(row.x[i]) >> 31) & Code::kNegation;
      }
    }
    return best;
  }

  [[nodiscard]] THRUD_DEVICE uint32_t rank() const { return rank_; }
  [[nodiscard]] THRUD_DEVICE uint16_t scale() const { return scale_; }

  // `codes` is the start of a block's keys or values.
  THRUD_DEVICE void store(uint8_t* codes, int token) const {
    uint8_t* word = codes + token * packed::kChunkRowBytes +
                    (Fields::group() * Code::kGroupBytes + 2 * Fields::word());
    store_group<0>(word, token);
    if constexpr (Fields::kCount > kGroupFields)
      store_group<kGroupFields>(word + Code::kGroupBytes, token);
  }

 private:
  static constexpr int kGroupFields = lesser(Fields::kCount, 8);  // The lane's, in one group.

  // The lane's codes from kFirst on. `word` is the token's, in the group's first chunk.
  template <int kFirst>
  THRUD_DEVICE void store_group(uint8_t* word, int token) const {
    uint32_t nibbles[2] = {};
    uint32_t pairs = signs_ >> (Fields::kCount - kGroupFields - kFirst) << (16 - kGroupFields);
#pragma unroll
    for (int i = 0; i < kGroupFields; ++i) {
      nibbles[i / 4] |= packed::nibble_bits<Code>(codes_[kFirst + i], i);
      pairs |= packed::pair_bits(codes_[kFirst + i] & 1, i);
    }
    const auto store_word = [&](int chunk, uint32_t bits) {
      if (!Fields::is_idle())
        *reinterpret_cast<uint16_t*>(word + chunk * packed::kChunkBytes) = bits;
    };
    const int first = Fields::first_field();
    if constexpr (Fields::kCount == 2) {
      word[first / 4 * packed::kChunkBytes + first % 4 / 2] = nibbles[0];
    } else {
#pragma unroll
      for (int i = 0; i < kGroupFields / 4; ++i) store_word(first / 4 + i, nibbles[i]);
    }
    if constexpr (Code::kChunks == 3) {
      pairs >>= first;
#pragma unroll
      for (int distance = 8; distance < 64 / Fields::kCount; distance *= 2) {
        pairs |= __shfl_xor_sync(ptx::kAllLanes, pairs, distance);
      }
      if (first != 0) return;
      if (kDim % packed::kGroupChannels != 0 &&
          packed::in_half_group(kDim, Fields::first_channel())) {
        word[packed::half_group_byte_at(token) - token * packed::kChunkRowBytes] =
            packed::byte_from_pairs(pairs);
      } else {
        store_word(2, pairs);
      }
    }
  }

  THRUD_DEVICE PackedRow(const float (&shares)[Fields::kCount], int candidate) {
    packed::Match own{};
#pragma unroll
    for (int i = 0; i < Fields::kCount; ++i) {
      const packed::Rounded rounded = Code::round(shares[i], Code::peak(candidate));
      codes_[i] = rounded.code;
      own.product = fmaf(shares[i], rounded.magnitude, own.product);
      own.square = fmaf(rounded.magnitude, rounded.magnitude, own.square);
    }
    if (Fields::is_idle()) own = {};
    match_ = {sum_over_warp(own.product), sum_over_warp(own.square)};
    rank_ = match_.rank(candidate);
  }

  uint32_t codes_[Fields::kCount];
  uint32_t signs_ = 0;  // e2m3's, which stay out of its codes. The first is the highest.
  packed::Match match_;
  uint32_t rank_;
  uint16_t scale_ = 0;
};

}  // namespace thrud::cuda

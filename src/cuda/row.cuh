// A row of q, k or v spread over neighbouring lanes, 16 channels each unless it says otherwise.
#pragma once

#include "core/cache.h"
#include "core/rotation.h"
#include "cuda/ptx/math.cuh"
#include "plan/instances.h"

namespace thrud::cuda {

inline constexpr int kSliceChannels = 16;

// A lane's channels as they are in memory.
template <int kChannels>
struct RawChannels {
  uint32_t pairs[kChannels / 2];

  [[nodiscard]] THRUD_DEVICE uint4 half(int i) const {
    return {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]};
  }
};

// Tensors may have any stride, so a row may be only 2-byte aligned.
template <int kChannels = kSliceChannels>
THRUD_DEVICE RawChannels<kChannels> load_slice(const uint8_t* row, int first_channel) {
  const auto* from = reinterpret_cast<const uint16_t*>(row) + first_channel;
  RawChannels<kChannels> raw;
  if (reinterpret_cast<uintptr_t>(from) % sizeof(uint4) == 0) {
#pragma unroll
    for (int i = 0; i < kChannels / 2; i += 4) {
      const uint4 four = reinterpret_cast<const uint4*>(from)[i / 4];
      raw.pairs[i] = four.x;
      raw.pairs[i + 1] = four.y;
      raw.pairs[i + 2] = four.z;
      raw.pairs[i + 3] = four.w;
    }
    return raw;
  }
#pragma unroll
  for (int i = 0; i < kChannels / 2; ++i) {
    raw.pairs[i] = from[2 * i] | uint32_t{from[2 * i + 1]} << 16;
  }
  return raw;
}

// x = H x, for a row that is spread over kLanes neighbours. All of the mask `lanes` call it.
template <int kLanes, int kCount>
THRUD_DEVICE void hadamard(float (&x)[kCount], uint32_t lanes) {
#pragma unroll
  for (int half = 1; half < kCount; half *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((i & half) != 0) continue;
      const float difference = x[i] - x[i + half];
      x[i] += x[i + half];
      x[i + half] = difference;
    }
  }
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const float sign = (ptx::lane_index() & distance) != 0 ? -1.0F : 1.0F;
#pragma unroll
    for (float& own : x) own = fmaf(own, sign, __shfl_xor_sync(lanes, own, distance));
  }
}

// Every lane of the warp must take part in the methods that look at the whole row. If kDim is no
// power of two, the last quarter of the lanes have zeros.
template <int kDim, int kChannels = kSliceChannels>
struct RowSlice {
  static constexpr int kLanes = power_of_two_width(kDim) / kChannels;

  float x[kChannels];

  THRUD_DEVICE static int first_channel() { return ptx::thread_index() % kLanes * kChannels; }

  THRUD_DEVICE static bool in_first_half() { return ptx::thread_index() % kLanes < kLanes / 2; }

  THRUD_DEVICE static RowSlice widened(const RawChannels<kChannels>& raw, Dtype dtype) {
    RowSlice slice;
#pragma unroll
    for (int i = 0; i < kChannels / 2; ++i) {
      const float2 pair = ptx::unpack(dtype, raw.pairs[i]);
      slice.x[2 * i] = pair.x;
      slice.x[2 * i + 1] = pair.y;
    }
    return slice;
  }

  // One head of a calibration array that is `dim` wide, or `absent` everywhere if there is none.
  THRUD_DEVICE static RowSlice calibration(const float* array, int head, int dim, float absent) {
    RowSlice slice;
#pragma unroll
    for (int i = 0; i < kChannels; i += 4) {
      float4 four{absent, absent, absent, absent};
      const int at = head * dim + first_channel() + i;
      if (array != nullptr) four = *reinterpret_cast<const float4*>(array + at);
      slice.x[i] = four.x;
      slice.x[i + 1] = four.y;
      slice.x[i + 2] = four.z;
      slice.x[i + 3] = four.w;
    }
    return slice;
  }

  // 1 / sqrt(d), for the lane's block of the rotation.
  THRUD_DEVICE static float rotation_norm() {
    constexpr float kFirstBlock = rotation_block(kDim, 0);
    constexpr float kLastBlock = rotation_block(kDim, kDim - 1);
    return in_first_half() ? 1.0F / sqrtf(kFirstBlock) : 1.0F / sqrtf(kLastBlock);
  }

  // x = signs * x / sqrt(d): the first half of the rotation.
  THRUD_DEVICE void apply_signs() {
    const uint32_t first = ptx::here(threadIdx.x) % kLanes * kChannels;
    const auto flips =
        static_cast<uint32_t>(rotation_signs<kDim>(static_cast<int>(first / 64)) >> (first % 64));
    const float norm = rotation_norm();
#pragma unroll
    for (int i = 0; i < kChannels; ++i) x[i] *= (flips >> i & 1) != 0 ? -norm : norm;
  }

  // x = H x: the second half.
  THRUD_DEVICE void apply_hadamard() {
    constexpr int kLastBlockLanes = rotation_block(kDim, kDim - 1) / kChannels;
    hadamard<kLastBlockLanes>(x, ptx::kAllLanes);
    if constexpr (kLastBlockLanes < kLanes) {
      // The first block is twice as wide as the last, and takes one more step.
      const float sign = (ptx::lane_index() & kLastBlockLanes) != 0 ? -1.0F : 1.0F;
#pragma unroll
      for (float& own : x) {
        const float other = __shfl_xor_sync(ptx::kAllLanes, own, kLastBlockLanes);
        if (in_first_half()) own = fmaf(own, sign, other);
      }
    }
  }

  // NaN if the row holds one.
  [[nodiscard]] THRUD_DEVICE float largest_magnitude() const {
    float largest = 0;
#pragma unroll
    for (const float own : x) largest = ptx::max_or_nan(largest, fabsf(own));
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      largest = ptx::max_or_nan(largest, __shfl_xor_sync(ptx::kAllLanes, largest, distance));
    }
    return largest;
  }

  [[nodiscard]] THRUD_DEVICE float dot(const RowSlice& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) sum = fmaf(x[i], other.x[i], sum);
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      sum += __shfl_xor_sync(ptx::kAllLanes, sum, distance);
    }
    return sum;
  }
};

}  // namespace thrud::cuda

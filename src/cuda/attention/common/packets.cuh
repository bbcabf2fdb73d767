// Rows of q and of the output, spread over a warp's lanes in packets of eight channels.
#pragma once

#include "core/rotation.h"
#include "cuda/ptx/math.cuh"
#include "plan/instances.h"

namespace thrud::cuda {

inline constexpr int kPacketChannels = 8;

// For exponents from -126 to 127.
THRUD_DEVICE float power_of_two(int exponent) { return bits_as<float>((127 + exponent) << 23); }

struct Packet {
  float x[kPacketChannels];

  THRUD_DEVICE static Packet widened(uint4 pairs, Dtype dtype) {
    const float2 a = ptx::unpack(dtype, pairs.x);
    const float2 b = ptx::unpack(dtype, pairs.y);
    const float2 c = ptx::unpack(dtype, pairs.z);
    const float2 d = ptx::unpack(dtype, pairs.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
  }

  // `from` is 16-byte aligned, or else null, which gives `absent` in every channel.
  THRUD_DEVICE static Packet loaded(const float* from, float absent) {
    float4 low{absent, absent, absent, absent};
    float4 high = low;
    if (from != nullptr) {
      low = reinterpret_cast<const float4*>(from)[0];
      high = reinterpret_cast<const float4*>(from)[1];
    }
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  [[nodiscard]] THRUD_DEVICE uint4 narrowed(Dtype dtype) const {
    return {ptx::pack(dtype, x[0], x[1]), ptx::pack(dtype, x[2], x[3]),
            ptx::pack(dtype, x[4], x[5]), ptx::pack(dtype, x[6], x[7])};
  }

  THRUD_DEVICE void operator*=(float factor) {
#pragma unroll
    for (float& own : x) own *= factor;
  }

  THRUD_DEVICE void operator*=(const Packet& factors) {
#pragma unroll
    for (int i = 0; i < kPacketChannels; ++i) x[i] *= factors.x[i];
  }
};

// A warp holds 256 channels at a time: several rows, one, or one half of a row in each of a lane's
// two packets. If kDim is no power of two, the last quarter of a row's lanes are spare.
template <int kDim>
struct PacketRow {
  static constexpr int kWidth = power_of_two_width(kDim);
  static constexpr int kLanes = lesser(kWidth / kPacketChannels, ptx::kWarpSize);
  static constexpr int kPackets = kWidth / kPacketChannels / kLanes;

  Packet packets[kPackets];

  THRUD_DEVICE static int channel(int packet) {
    return static_cast<int>(ptx::here(threadIdx.x) % kLanes + packet * kLanes) * kPacketChannels;
  }

  // The bits of the largest magnitude in the row, which are a NaN's if it holds one.
  [[nodiscard]] THRUD_DEVICE uint32_t largest_bits() const {
    float largest = 0;
#pragma unroll
    for (const Packet& packet : packets) {
#pragma unroll
      for (const float own : packet.x) largest = ptx::max_or_nan(largest, fabsf(own));
    }
    auto bits = bits_as<uint32_t>(largest);
    if constexpr (kLanes == ptx::kWarpSize) {
      bits = __reduce_max_sync(ptx::kAllLanes, bits);
    } else {
#pragma unroll
      for (int distance = 1; distance < kLanes; distance *= 2) {
        bits = greater(bits, __shfl_xor_sync(ptx::kAllLanes, bits, distance));
      }
    }
    return bits;
  }
};

// The rotation of core/rotation.h on the tensor cores, which needs no shuffles.
//
// As a 16 x 16 matrix X, a warp's 256 channels have the Hadamard transform H X H. The first product
// mixes channels within 32 neighbours, and leaves its result as the second reads it. That mixes the
// runs of 32 that share a block, and leaves every channel in the lane where it began.
template <int kDim>
class Rotation {
 public:
  using Row = PacketRow<kDim>;

  THRUD_DEVICE Rotation() {
    const auto lane = static_cast<int>(ptx::here(threadIdx.x) % ptx::kWarpSize);
    const int runs = lesser(block_at(lane * kPacketChannels % Row::kWidth) / 32, 8);
    first_ = quarter_hadamard(lane, 0);
    second_ = quarter_hadamard(lane, 8 - runs);
  }

  // What a packet is multiplied by, before transform() to rotate a row or after it to undo that.
  THRUD_DEVICE static Packet signs(int packet, float times = 1) {
    const int channel = Row::channel(packet);
    const auto flips = static_cast<uint32_t>(rotation_signs<kDim>(channel / 64) >> channel % 64);
    constexpr float kFirstBlock = rotation_block(kDim, 0);
    constexpr float kLastBlock = rotation_block(kDim, kDim - 1);
    const float norm =
        times * (channel < Row::kWidth / 2 ? 16 / sqrtf(kFirstBlock) : 16 / sqrtf(kLastBlock));
    Packet signs;
#pragma unroll
    for (int i = 0; i < kPacketChannels; ++i) {
      signs.x[i] = bits_as<float>(bits_as<uint32_t>(norm) ^ (flips << (31 - i) & 0x80000000));
    }
    return signs;
  }

  // x = H x / 16, for channels under 2^11. If kExact, what fp16 would lose takes further MMAs.
  template <bool kExact>
  THRUD_DEVICE void transform(Row& row) const {
#pragma unroll
    for (Packet& packet : row.packets) {
      const float* x = packet.x;
      const float4 low = product<kExact>(first_, {x[0], x[1], x[2], x[3]});
      const float4 high = product<kExact>(first_, {x[4], x[5], x[6], x[7]});
      const float4 a = product<kExact>(second_, {low.x, low.y, high.x, high.y});
      const float4 b = product<kExact>(second_, {low.z, low.w, high.z, high.w});
      packet = {{a.x, a.y, b.x, b.y, a.z, a.w, b.z, b.w}};
    }
    if constexpr (Row::kPackets == 2) {
#pragma unroll
      for (int i = 0; i < kPacketChannels; ++i) {
        const float difference = row.packets[0].x[i] - row.packets[1].x[i];
        row.packets[0].x[i] += row.packets[1].x[i];
        row.packets[1].x[i] = difference;
      }
    }
  }

 private:
  THRUD_DEVICE static int block_at(int channel) {
    return rotation_block(kDim, lesser(channel, kDim - 1));
  }

  // H / 4 in fp16, but the identity in the index bits `apart`.
  THRUD_DEVICE static ptx::Fragment quarter_hadamard(int lane, int apart) {
    const int row = lane / 4;
    const int column = lane % 4 * 2;  // And the next.
    const uint32_t quarters = (row & ~apart & 1) != 0 ? 0xB4003400 : 0x34003400;
    const uint32_t sign = (__popc(row & column & ~apart) & 1) != 0 ? 0x80008000 : 0;
    const uint32_t kept = ((row ^ column) & apart & ~1) != 0 ? 0
                          : (apart & 1) != 0                 ? 0xFFFFU << row % 2 * 16
                                                             : ~0U;
    // The other three 8 x 8 corners are the same, but for the sign of the last.
    const uint32_t pair = (quarters ^ sign) & kept;
    return {{pair, pair, pair, pair ^ 0x80008000}};
  }

  template <bool kExact>
  THRUD_DEVICE static float4 product(const ptx::Fragment& a, float4 x) {
    constexpr Dtype kType = Dtype::kFp16;
    const uint32_t low = ptx::pack(kType, x.x, x.y);
    const uint32_t high = ptx::pack(kType, x.z, x.w);
    float sums[4] = {};
    ptx::mma<kType>(sums, a, low, high);
    if constexpr (kExact) {
      const float2 kept_low = ptx::unpack(kType, low);
      const float2 kept_high = ptx::unpack(kType, high);
      ptx::mma<kType>(sums, a, ptx::pack(kType, x.x - kept_low.x, x.y - kept_low.y),
                      ptx::pack(kType, x.z - kept_high.x, x.w - kept_high.y));
    }
    return {sums[0], sums[1], sums[2], sums[3]};
  }

  ptx::Fragment first_;
  ptx::Fragment second_;
};

}  // namespace thrud::cuda

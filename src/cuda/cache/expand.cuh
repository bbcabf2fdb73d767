// What the lean and the general kernels of thrud_expand share.
//
// Most of the traffic is the stores, so they set the layout: 8 neighbouring channels are one
// 16-byte store. In a packed row these are field j of all 8 words (core/packed.h), so a lane loads
// whole rows of chunks, and unpacks two words at a time.
#pragma once

#include "core/expand.h"
#include "core/packed.h"
#include "cuda/cuda.h"
#include "cuda/row.cuh"

namespace thrud::cuda {

inline constexpr int kExpandThreads = 256;
inline constexpr int kFieldChannels = 8;

// Finding a token takes three loads in a row, so a lane goes on to several of its heads.
inline constexpr int kLaneHeads = 4;

// The work of kLanes neighbours: one row of the output, and a few of its heads.
template <int kLanes>
struct ExpandTask {
  int row;
  RowSource source;
  TokenPlace at;
  int first_head;
  int end_head;

  static dim3 blocks(const ExpandProblem& problem) {
    return dim3(ceil_div(problem.k.tokens, kExpandThreads / kLanes),
                ceil_div(problem.cache.kv_heads, kLaneHeads));
  }

  // Every lane takes part in the shuffles. So those past the last row write it again, and those
  // with no token decode the cache's first and drop the result.
  THRUD_DEVICE static ExpandTask own(const ExpandProblem& problem) {
    const int row =
        lesser(ptx::block_index() * (kExpandThreads / kLanes) + ptx::thread_index() / kLanes,
               problem.k.tokens - 1);
    const RowSource source = source_of_row(problem, row);
    const TokenPlace at = source.cached ? source.place : TokenPlace{};
    const int first_head = static_cast<int>(blockIdx.y) * kLaneHeads;
    return {row, source, at, first_head, lesser(first_head + kLaneHeads, problem.cache.kv_heads)};
  }

  // Writes x[0] to x[7].
  THRUD_DEVICE void store(const Tensor& out, int head, int channel, const float* x) const {
    const uint32_t filler = ptx::pack(out.dtype, source.filler, source.filler);
    RawChannels<kFieldChannels> raw;
#pragma unroll
    for (int i = 0; i < kFieldChannels / 2; ++i) {
      raw.pairs[i] = source.cached ? ptx::pack(out.dtype, x[2 * i], x[2 * i + 1]) : filler;
    }
    *reinterpret_cast<uint4*>(out.row(row, head) + 2 * channel) = raw.half(0);
  }
};

// The codes' values for 8 channels of a row of kDim. `codes` is the token's row in the first chunk
// of a block's keys or values.
template <class Code, int kDim>
THRUD_DEVICE void unpack_field(const uint8_t* codes, int token, int channel, float* x) {
  const int field = channel % packed::kGroupChannels / kFieldChannels;
  const uint8_t* group = codes + channel / packed::kGroupChannels * Code::kGroupBytes;
  const auto words_at = [&](int offset) {
    return bits_as<RawChannels<kFieldChannels>>(*reinterpret_cast<const uint4*>(group + offset));
  };
  const auto nibbles = words_at(field / 4 * packed::kChunkBytes);
  RawChannels<kFieldChannels> outer_bits{};
  if constexpr (Code::kChunks == 3) {
    if (kDim % packed::kGroupChannels != 0 && packed::in_half_group(kDim, channel)) {
      outer_bits = words_at(packed::kChunkBytes - token / 8 * 8 * packed::kChunkRowBytes);
#pragma unroll
      for (uint32_t& two : outer_bits.pairs) {
        const uint32_t own = two >> (token / 8 * 8);
        two = packed::pairs_from_byte(own) | packed::pairs_from_byte(own >> 16) << 16;
      }
    } else {
      outer_bits = words_at(2 * packed::kChunkBytes);
    }
  }

#pragma unroll
  for (int i = 0; i < kFieldChannels / 2; ++i) {
    const uint32_t two = nibbles.pairs[i] >> (4 * (field % 4)) & 0x000F000F;
    if constexpr (Code::kChunks == 3) {
      // These are the fp16 numbers value x 2^-14.
      const float2 small =
          ptx::unpack(Dtype::kFp16, two << 8 | (outer_bits.pairs[i] << field & 0x80808080));
      x[2 * i] = small.x * 0x1p14F;
      x[2 * i + 1] = small.y * 0x1p14F;
    } else {
      // Under these bits, a nibble n is the fp16 number 1024 + n.
      const float2 lifted = ptx::unpack(Dtype::kFp16, two | 0x64006400);
      x[2 * i] = lifted.x - (1024 + kInt4Max);
      x[2 * i + 1] = lifted.y - (1024 + kInt4Max);
    }
  }
}

// 8 channels of a plain row.
template <Format kFormat>
THRUD_DEVICE void load_plain_field(const CacheSide& side, TokenPlace at, int head, int channel,
                                   float* x) {
  const uint8_t* row = side.block(at.page, head, at.block) + at.token * side.token_stride;
  if constexpr (kFormat == Format::kFp8) {
    const uint64_t codes = *reinterpret_cast<const uint64_t*>(row + channel);
    const float scale = side.scale(head);
#pragma unroll
    for (int i = 0; i < kFieldChannels; ++i) {
      x[i] = scale * decode_e4m3(static_cast<uint8_t>(codes >> (8 * i)));
    }
  } else {
    const auto field = RowSlice<kFieldChannels, kFieldChannels>::widened(
        load_slice<kFieldChannels>(row, channel),
        kFormat == Format::kBf16 ? Dtype::kBf16 : Dtype::kFp16);
    memcpy(x, field.x, sizeof field.x);
  }
}

void expand_general(const ExpandProblem& problem, const Queue& queue);

}  // namespace thrud::cuda

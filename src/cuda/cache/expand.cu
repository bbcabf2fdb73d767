// thrud_expand: cached tokens become rows of 16-bit numbers.
//
// Most of the traffic is the stores, so they set the layout. A lane has 8 neighbouring channels,
// which is one 16-byte store. In a packed row these are field j of all 8 words (core/packed.h),
// so the lane loads whole rows of chunks, and unpacks two words at a time.
#include "core/expand.h"
#include "core/instances.h"
#include "core/packed.h"
#include "cuda/launch.cuh"
#include "cuda/row.cuh"

namespace thrud::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kLaneChannels = 8;

// Finding a token takes three loads in a row, so a lane goes on to several of its heads.
constexpr int kLaneHeads = 4;

template <int kDim>
using Slice = RowSlice<kDim, kLaneChannels>;

// The codes' values. `codes` is the token's row in the first chunk of a block's keys or values.
template <class Code, int kDim>
THRUD_DEVICE Slice<kDim> unpack_codes(const uint8_t* codes) {
  const int channel = Slice<kDim>::first_channel();
  const int field = channel % packed::kGroupChannels / kLaneChannels;
  const uint8_t* group = codes + channel / packed::kGroupChannels * Code::kGroupBytes;
  const auto chunk = [&](int index) {
    return bits_as<RawChannels<kLaneChannels>>(
        *reinterpret_cast<const uint4*>(group + index * packed::kChunkBytes));
  };
  const auto nibbles = chunk(field / 4);
  RawChannels<kLaneChannels> outer_bits{};
  if constexpr (Code::kChunks == 3) outer_bits = chunk(2);

  Slice<kDim> slice;
#pragma unroll
  for (int i = 0; i < kLaneChannels / 2; ++i) {
    const uint32_t two = nibbles.pairs[i] >> (4 * (field % 4)) & 0x000F000F;
    if constexpr (Code::kChunks == 3) {
      // These are the fp16 numbers value x 2^-14.
      const float2 small =
          ptx::unpack(Dtype::kFp16, two << 8 | (outer_bits.pairs[i] << field & 0x80808080));
      slice.x[2 * i] = small.x * 0x1p14F;
      slice.x[2 * i + 1] = small.y * 0x1p14F;
    } else {
      // Under these bits, a nibble n is the fp16 number 1024 + n.
      const float2 lifted = ptx::unpack(Dtype::kFp16, two | 0x64006400);
      slice.x[2 * i] = lifted.x - (1024 + kInt4Max);
      slice.x[2 * i + 1] = lifted.y - (1024 + kInt4Max);
    }
  }
  return slice;
}

template <int kDim>
struct KeyAndValue {
  Slice<kDim> key;
  Slice<kDim> value;
};

// All lanes of the warp must call this, since undoing the rotation shuffles. Every load comes
// before that, so that they wait for memory together.
template <Format kFormat, int kDim>
THRUD_DEVICE KeyAndValue<kDim> load_packed(const Cache& cache, TokenPlace at, int head) {
  constexpr BlockLayout kBlock = block_layout(kFormat, kDim);
  const uint8_t* block = cache.keys.block(at.page, head, at.block);
  const uint8_t* codes = block + at.token * packed::kChunkRowBytes;
  auto key = unpack_codes<packed::CodeOf<kFormat, Part::kKey>, kDim>(codes);
  auto value =
      unpack_codes<packed::CodeOf<kFormat, Part::kValue>, kDim>(codes + kBlock.values_at());
  const float2 scales = ptx::unpack(
      Dtype::kBf16, reinterpret_cast<const uint32_t*>(block + kBlock.key_bytes)[at.token]);
  const auto gain = Slice<kDim>::calibration(cache.key_gain, head, 1);
#pragma unroll
  for (int i = 0; i < kLaneChannels; ++i) {
    key.x[i] *= scales.x;
    value.x[i] *= scales.y;
  }

  key.apply_hadamard();
  key.apply_signs();
#pragma unroll
  for (int i = 0; i < kLaneChannels; ++i) key.x[i] *= gain.x[i];
  if constexpr (format_info(kFormat).rotates_values()) {
    value.apply_hadamard();
    value.apply_signs();
  }
  return {key, value};
}

template <Format kFormat, int kDim>
THRUD_DEVICE Slice<kDim> load_plain(const CacheSide& side, TokenPlace at, int head) {
  const uint8_t* row = side.block(at.page, head, at.block) + at.token * side.token_stride;
  const int channel = Slice<kDim>::first_channel();
  if constexpr (kFormat == Format::kFp8) {
    const uint64_t codes = *reinterpret_cast<const uint64_t*>(row + channel);
    const float scale = side.scale(head);
    Slice<kDim> slice;
#pragma unroll
    for (int i = 0; i < kLaneChannels; ++i) {
      slice.x[i] = scale * decode_e4m3(static_cast<uint8_t>(codes >> (8 * i)));
    }
    return slice;
  } else {
    return Slice<kDim>::widened(load_slice<kLaneChannels>(row, channel),
                                kFormat == Format::kBf16 ? Dtype::kBf16 : Dtype::kFp16);
  }
}

template <Format kFormat, int kDim>
THRUD_DEVICE KeyAndValue<kDim> load_token(const Cache& cache, TokenPlace at, int head) {
  if constexpr (format_info(kFormat).packed) {
    return load_packed<kFormat, kDim>(cache, at, head);
  } else {
    return {load_plain<kFormat, kDim>(cache.keys, at, head),
            load_plain<kFormat, kDim>(cache.values, at, head)};
  }
}

template <int kDim>
THRUD_DEVICE void store_row(const Tensor& out, int row, int head, const Slice<kDim>& slice,
                            const RowSource& source) {
  const uint32_t filler = ptx::pack(out.dtype, source.filler, source.filler);
  RawChannels<kLaneChannels> raw;
#pragma unroll
  for (int i = 0; i < kLaneChannels / 2; ++i) {
    raw.pairs[i] =
        source.cached ? ptx::pack(out.dtype, slice.x[2 * i], slice.x[2 * i + 1]) : filler;
  }
  *reinterpret_cast<uint4*>(out.row(row, head) + 2 * Slice<kDim>::first_channel()) = raw.half(0);
}

template <Format kFormat, int kDim>
__global__ void __launch_bounds__(kThreads)
    expand_rows(const __grid_constant__ ExpandProblem problem) {
  ptx::wait_for_predecessor();
  constexpr int kLanes = Slice<kDim>::kLanes;

  // Every lane takes part in the shuffles. So those past the last row write it again, and those
  // with no token decode the cache's first and drop the result.
  const int row = lesser(ptx::block_index() * (kThreads / kLanes) + ptx::thread_index() / kLanes,
                         problem.k.tokens - 1);
  const RowSource source = source_of_row(problem, row);
  const TokenPlace at = source.cached ? source.place : TokenPlace{};
  const int first_head = static_cast<int>(blockIdx.y) * kLaneHeads;
  const int end_head = lesser(first_head + kLaneHeads, problem.cache.kv_heads);
#pragma unroll 1
  for (int head = first_head; head < end_head; ++head) {
    const auto token = load_token<kFormat, kDim>(problem.cache, at, head);
    store_row<kDim>(problem.k, row, head, token.key, source);
    store_row<kDim>(problem.v, row, head, token.value, source);
  }
}

}  // namespace

void expand(const ExpandProblem& problem, const Queue& queue) {
  with_instance(problem.cache.format, problem.cache.head_dim, [&]<Format kFormat, int kDim>() {
    const dim3 blocks(ceil_div(problem.k.tokens, kThreads / Slice<kDim>::kLanes),
                      ceil_div(problem.cache.kv_heads, kLaneHeads));
    launch<expand_rows<kFormat, kDim>>(queue, {blocks, kThreads}, problem);
  });
}

}  // namespace thrud::cuda

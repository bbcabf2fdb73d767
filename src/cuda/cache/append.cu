#include <cuda_fp8.h>

#include "core/decode.h"
#include "cuda/launch.cuh"
#include "cuda/row.cuh"

namespace thrud::cuda {
namespace {

constexpr int kThreads = 64;

// Where a lane's row goes. Lanes with nowhere to write still take part in the shuffles.
struct Target {
  Part part;
  int head;
  bool wanted;
  TokenPlace at;
};

template <int kDim>
THRUD_DEVICE void store_fp6(const Cache& cache, const Target& target, const RowSlice<kDim>& row) {
  const fp6::RowScale scale = fp6::row_scale(row.largest_magnitude());
  const int first = RowSlice<kDim>::first_channel();
  const int field = first % fp6::kGroupChannels / 8;

  // Two lanes share each word of a nibble chunk, and four each word of the third chunk.
  uint32_t nibbles[4] = {};
  uint32_t pairs[4] = {};
#pragma unroll
  for (int i = 0; i < kSliceChannels; ++i) {
    const uint32_t code = encode_e2m3(row.x[i] * scale.inverse);
    nibbles[i % 8 / 2] |= fp6::nibble_bits(code, i / 8) << (i % 2 * 16);
    pairs[i % 8 / 2] |= fp6::pair_bits(code, i / 8) << (i % 2 * 16);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    nibbles[i] <<= 4 * (field % 4);
    nibbles[i] |= __shfl_xor_sync(ptx::kAllLanes, nibbles[i], 1);
    pairs[i] >>= field;
    pairs[i] |= __shfl_xor_sync(ptx::kAllLanes, pairs[i], 1);
    pairs[i] |= __shfl_xor_sync(ptx::kAllLanes, pairs[i], 2);
  }
  if (!target.wanted) return;

  constexpr BlockLayout kBlock = block_layout(Format::kFp6, kDim);
  uint8_t* block = cache.keys.block(target.at.page, target.head, target.at.block);
  uint8_t* group = block + (target.part == Part::kKey ? 0 : kBlock.values_at()) +
                   first / fp6::kGroupChannels * fp6::kGroupBytes +
                   target.at.token * fp6::kChunkRowBytes;
  const auto store_chunk = [&](int chunk, const uint32_t (&x)[4]) {
    *reinterpret_cast<uint4*>(group + chunk * fp6::kChunkBytes) = {x[0], x[1], x[2], x[3]};
  };
  if (field % 4 == 0) store_chunk(field / 4, nibbles);
  if (field == 2) store_chunk(2, pairs);
  if (first == 0) {
    auto* scales = reinterpret_cast<uint16_t*>(block + kBlock.key_bytes);
    scales[2 * target.at.token + static_cast<int>(target.part)] = scale.code;
  }
}

template <int kDim>
THRUD_DEVICE uint4 encode_fp8(const RowSlice<kDim>& row, float scale) {
  const auto two = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({row.x[i] / scale, row.x[i + 1] / scale}, __NV_SATFINITE,
                                    __NV_E4M3);
  };
  const auto four = [&](int i) { return two(i) | two(i + 2) << 16; };
  return {four(0), four(4), four(8), four(12)};
}

// blockIdx.y chooses keys or values.
template <int kDim>
__global__ void __launch_bounds__(kThreads)
    append_rows(const __grid_constant__ SlotProblem problem) {
  using Row = RowSlice<kDim>;
  const Cache& cache = problem.cache;
  const auto part = static_cast<Part>(blockIdx.y);
  const Tensor& source = part == Part::kKey ? problem.k : problem.v;
  const int rows = source.tokens * source.heads;
  const int index =
      ptx::block_index() * (kThreads / Row::kLanes) + ptx::thread_index() / Row::kLanes;
  const int token = lesser(index, rows - 1) / source.heads;
  const int head = index % source.heads;

  ptx::take_turn();
  const int64_t slot = problem.slots[token];
  const RawSlice raw = load_slice(source.row(token, head), Row::first_channel());
  const bool transformed = part == Part::kKey && format_info(cache.format).packed;
  const Row offset = Row::calibration(transformed ? cache.key_offset : nullptr, head, 0);
  const Row gain = Row::calibration(transformed ? cache.key_gain : nullptr, head, 1);
  const Target target{part, head, index < rows && cache.holds_slot(slot), cache.place(slot)};

  Row row = Row::widened(raw, source.dtype);
  if (transformed) {
#pragma unroll
    for (int i = 0; i < kSliceChannels; ++i)
      row.x[i] = __fdividef(row.x[i] - offset.x[i], gain.x[i]);
    row.apply_signs();
    row.apply_hadamard();
  }
  if (cache.format == Format::kFp6) {
    store_fp6(cache, target, row);
    return;
  }
  if (!target.wanted) return;

  const CacheSide& side = part == Part::kKey ? cache.keys : cache.values;
  auto* stored = reinterpret_cast<uint4*>(side.block(target.at.page, head, target.at.block) +
                                          target.at.token * side.token_stride);
  const int lane = Row::first_channel() / kSliceChannels;
  if (cache.format == Format::kFp8) {
    stored[lane] = encode_fp8(row, side.scale(head));
  } else {
    stored[2 * lane] = raw.half(0);
    stored[2 * lane + 1] = raw.half(1);
  }
}

template <int kDim>
void launch_append(const SlotProblem& problem, const Queue& queue) {
  const int blocks =
      ceil_div(problem.k.tokens * problem.k.heads, kThreads / RowSlice<kDim>::kLanes);
  launch<append_rows<kDim>>(queue, {dim3(blocks, 2), kThreads}, problem);
}

}  // namespace

void append(const SlotProblem& problem, const Queue& queue) {
  if (problem.cache.head_dim == 64) {
    launch_append<64>(problem, queue);
  } else if (problem.cache.head_dim == 128) {
    launch_append<128>(problem, queue);
  } else {
    launch_append<256>(problem, queue);
  }
}

}  // namespace thrud::cuda

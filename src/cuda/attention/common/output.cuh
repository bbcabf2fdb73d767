// Writing finished rows.
#pragma once

#include "core/rotation.h"
#include "cuda/attention/common/anchor.cuh"
#include "cuda/attention/common/packets.cuh"
#include "cuda/attention/common/view.cuh"
#include "cuda/row.cuh"

namespace thrud::cuda {

// Where a row of the result goes.
struct OutputRow {
  int token;  // Of q.
  int head;

  THRUD_DEVICE static OutputRow of(const AttentionProblem& problem, const Piece& piece, int row) {
    const RowPlace place = place_of(problem, piece, row);
    return {piece.request.first_token + place.token, place.head};
  }

  // Adds the sink and writes the LSE. Returns the share of the whole that the keys have.
  [[nodiscard]] THRUD_DEVICE float finish(const AttentionProblem& problem, const Denominator& keys,
                                          bool writes_lse) const {
    const float sink = problem.sinks == nullptr ? -INFINITY : problem.sinks[head] * kLog2E;
    const float top = fmaxf(keys.top, sink);
    const float own = keys.against(top);
    const float whole = own + ptx::exp2_fast(sink - top);
    if (writes_lse && problem.lse != nullptr) {
      problem.lse[token * problem.q.heads + head] = (top + ptx::log2_fast(whole)) * kLn2;
    }
    return own == 0 ? 0 : __fdividef(own, whole);
  }

  [[nodiscard]] THRUD_DEVICE uint8_t* address(const AttentionProblem& problem) const {
    return problem.out.row(token, head);
  }
};

THRUD_DEVICE float4 scaled(float4 x, float factor) {
  return {x.x * factor, x.y * factor, x.z * factor, x.w * factor};
}

// Writes groups of four channels, kStep channels apart. Tensors may have any stride, so a row may
// be aligned only to its elements.
template <int kCount, int kStep>
THRUD_DEVICE void store_quads(uint8_t* row, Dtype dtype, int channel, const float4 (&x)[kCount]) {
  const auto address = reinterpret_cast<uintptr_t>(row);
  if (dtype == Dtype::kFp32) {
    float* to = reinterpret_cast<float*>(row) + channel;
    if (address % sizeof(float4) == 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) *reinterpret_cast<float4*>(to + i * kStep) = x[i];
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      to[i * kStep] = x[i].x;
      to[i * kStep + 1] = x[i].y;
      to[i * kStep + 2] = x[i].z;
      to[i * kStep + 3] = x[i].w;
    }
    return;
  }
  uint16_t* to = reinterpret_cast<uint16_t*>(row) + channel;
  uint2 pairs[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    pairs[i] = {ptx::pack(dtype, x[i].x, x[i].y), ptx::pack(dtype, x[i].z, x[i].w)};
  }
  if (address % sizeof(uint2) == 0) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) *reinterpret_cast<uint2*>(to + i * kStep) = pairs[i];
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    to[i * kStep] = static_cast<uint16_t>(pairs[i].x);
    to[i * kStep + 1] = static_cast<uint16_t>(pairs[i].x >> 16);
    to[i * kStep + 2] = static_cast<uint16_t>(pairs[i].y);
    to[i * kStep + 3] = static_cast<uint16_t>(pairs[i].y >> 16);
  }
}

// Eight neighbouring channels, in one store if they can be.
template <Path kPath = Path::kUsual>
THRUD_DEVICE void store_packet(uint8_t* row, Dtype dtype, int channel, const Packet& packet) {
  const float* x = packet.x;
  rarely_if<kPath>(
      dtype == Dtype::kFp32 || reinterpret_cast<uintptr_t>(row) % sizeof(uint4) != 0,
      [&] {
        store_quads<2, 4>(row, dtype, channel,
                          {{x[0], x[1], x[2], x[3]}, {x[4], x[5], x[6], x[7]}});
      },
      [&] { *reinterpret_cast<uint4*>(row + 2 * channel) = packet.narrowed(dtype); });
}

// A row of floats on its way out of shared memory, spread over neighbouring lanes.
inline constexpr int kOutputLanes = 16;

template <class T>
class OutputSlice {
 public:
  THRUD_DEVICE explicit OutputSlice(const float* row) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      quads_[i] = *reinterpret_cast<const float4*>(row + first_channel() + i * kStep);
    }
  }

  THRUD_DEVICE void store(uint8_t* to, Dtype dtype, float factor) {
    constexpr bool kRotated = format_info(T::kFormat).rotates_values();
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float norm = 1 / sqrtf(static_cast<float>(rotation_block(kDim, i * kStep)));
      quads_[i] = scaled(quads_[i], kRotated ? factor * norm : factor);
    }
    if constexpr (kRotated) unrotate<0>();
    store_quads<kQuads, kStep>(to, dtype, first_channel(), quads_);
  }

 private:
  static constexpr int kDim = T::kValueDim;
  static constexpr int kStep = 4 * kOutputLanes;
  static constexpr int kQuads = ceil_div(kDim, kStep);

  THRUD_DEVICE static int first_channel() { return ptx::lane_index() % kOutputLanes * 4; }

  // x = signs * (H x), for the blocks from channel kFirst on. A channel's bits are, from the
  // lowest: place in the quad, lane, quad.
  template <int kFirst>
  THRUD_DEVICE void unrotate() {
    constexpr int kSize = rotation_block(kDim, kFirst);
    constexpr int kFirstQuad = kFirst / kStep;
    const uint32_t row_lanes = 0xFFFFU << (ptx::lane_index() & kOutputLanes);
    float x[4 * ceil_div(kSize, kStep)];
    memcpy(x, quads_ + kFirstQuad, sizeof x);
    hadamard<lesser(kSize / 4, kOutputLanes)>(x, row_lanes);
#pragma unroll
    for (int i = 0; i < 4 * ceil_div(kSize, kStep); ++i) {
      const auto flips =
          static_cast<uint32_t>(rotation_signs<kDim>(kFirstQuad + i / 4) >> first_channel());
      x[i] = bits_as<float>(bits_as<uint32_t>(x[i]) ^ (flips << (31 - i % 4) & 0x80000000));
    }
    memcpy(quads_ + kFirstQuad, x, sizeof x);
    if constexpr (kFirst + kSize < kDim) unrotate<kFirst + kSize>();
  }

  float4 quads_[kQuads];
};

// Finding the rows that no request owns costs a trip to memory, so only the last blocks do it: they
// are the likeliest to be idle.
THRUD_DEVICE int clearing_blocks() { return ceil_div(static_cast<int>(gridDim.x), 4); }
THRUD_DEVICE int block_from_the_end() {
  return static_cast<int>(gridDim.x) - 1 - ptx::block_index();
}
THRUD_DEVICE bool clears_unowned_rows() { return block_from_the_end() < clearing_blocks(); }

// Gives those rows the result of seeing nothing, a warp to a row.
THRUD_DEVICE void clear_unowned_rows(const AttentionProblem& problem) {
  const int blocks = clearing_blocks();
  const int block = block_from_the_end();
  const Range owned = owned_tokens(problem);
  const int warps = static_cast<int>(blockDim.x) / ptx::kWarpSize;
  const int heads = problem.q.heads;
#pragma unroll 1
  for (int index = block * warps + ptx::warp_index();
       index < (problem.q.tokens - owned.size()) * heads; index += blocks * warps) {
    const int token = index / heads;
    const OutputRow row{token < owned.begin ? token : token + owned.size(), index % heads};
    const float zero = row.finish(problem, Denominator::empty(), ptx::lane_index() == 0);
#pragma unroll 1
    for (int channel = ptx::lane_index(); channel < problem.out.dim; channel += ptx::kWarpSize) {
      store_element(row.address(problem), problem.out.dtype, channel, zero);
    }
  }
}

}  // namespace thrud::cuda

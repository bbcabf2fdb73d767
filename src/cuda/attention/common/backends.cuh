// The two MMA back ends. Both multiply fragments in registers, 16 rows for each warp, by an operand
// in shared memory that has one column for each query row.
#pragma once

#include <type_traits>

#include "cuda/attention/common/codecs.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "plan/tile.h"

namespace thrud::cuda {

// Where element i of a lane's accumulator lies among the warp's 16 rows.
THRUD_DEVICE int accumulator_row(int i) { return ptx::lane_index() / 4 + i / 2 % 2 * 8; }
THRUD_DEVICE int accumulator_column(int i) { return i / 4 * 8 + ptx::lane_index() % 4 * 2 + i % 2; }

// The shared operand: for each 8 steps along K, 16 bytes of every query row.
template <int kRows, int kPadding = 0>
struct Operand {
  static constexpr int kChunkBytes = kRows * 16 + kPadding;
  static constexpr int kStepBytes = 2 * kChunkBytes;  // One MMA's worth.

  THRUD_DEVICE static int offset(int row, int chunk) { return chunk * kChunkBytes + row * 16; }
};

// The lanes of a row of q each write other chunks, which must lie in other banks.
template <int kRows>
using QueryOperand = Operand<kRows, kQueryPadding>;

template <Dtype kType, int kRows>
struct MmaSync {
  using Accumulator = float[kRows / 2];

  THRUD_DEVICE static void publish_operand() {}
  THRUD_DEVICE static void begin() {}
  THRUD_DEVICE static void end() {}
  THRUD_DEVICE static void drain() {}
  THRUD_DEVICE static void pin(Accumulator& /*d*/) {}
  THRUD_DEVICE static void pin(Fragment& /*a*/) {}

  template <class Layout>
  THRUD_DEVICE static SharedAddress operand(SharedAddress start) {
    return start;
  }

  // d[i] = a[i] x the 16 rows of b at `step`, plus d[i] if `add`.
  template <class Layout, int kCount>
  THRUD_DEVICE static void multiply(Accumulator* d, const Fragment* a, SharedAddress b, int step,
                                    bool add) {
#pragma unroll
    for (int i = 0; i < kCount * kRows / 2; ++i) {
      if (!add) d[i / (kRows / 2)][i % (kRows / 2)] = 0;
    }
    b += step * Layout::kStepBytes;
#pragma unroll
    for (int row = 0; row + 16 <= kRows; row += 16) add_rows<Layout, kCount, 16>(d, a, b, row);
    if constexpr (kRows % 16 != 0) add_rows<Layout, kCount, 8>(d, a, b, kRows - 8);
  }

 private:
  template <class Layout, int kCount, int kAtOnce>
  THRUD_DEVICE static void add_rows(Accumulator* d, const Fragment* a, SharedAddress b, int row) {
    const int lane = ptx::lane_index();
    const int own_row = row + lane % 8 + (kAtOnce == 16 ? lane / 16 * 8 : 0);
    uint32_t x[kAtOnce / 4];
    ptx::load_matrices<false, kAtOnce / 4>(x, b + Layout::offset(own_row, lane / 8 % 2));
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int j = 0; j < kAtOnce / 8; ++j) {
        ptx::mma<kType>(d[i] + row / 2 + 4 * j, a[i], x[2 * j], x[2 * j + 1]);
      }
    }
  }
};

// Asynchronous: one batch between begin() and end() runs while the next is being unpacked.
template <Dtype kType, int kRows>
struct Wgmma {
  using Accumulator = float[kRows / 2];

  THRUD_DEVICE static void publish_operand() { ptx::publish_to_async_proxy(); }
  THRUD_DEVICE static void begin() { ptx::wgmma_begin(); }
  THRUD_DEVICE static void end() {
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
  }
  THRUD_DEVICE static void drain() { ptx::wgmma_wait<0>(); }
  THRUD_DEVICE static void pin(Accumulator& d) { ptx::pin(d); }
  THRUD_DEVICE static void pin(Fragment& a) { ptx::pin(a); }

  template <class Layout>
  THRUD_DEVICE static uint64_t operand(SharedAddress start) {
    return ptx::matrix_descriptor(start, Layout::kChunkBytes, 128);
  }

  template <class Layout, int kCount>
  THRUD_DEVICE static void multiply(Accumulator* d, const Fragment* a, uint64_t b, int step,
                                    bool add) {
    b = ptx::advanced(b, step * Layout::kStepBytes);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (add) {
        ptx::wgmma<kType, true>(d[i], a[i], b);
      } else {
        ptx::wgmma<kType, false>(d[i], a[i], b);
      }
    }
  }
};

template <Dtype kType, int kRows>
using Backend = std::conditional_t<ptx::kHasWgmma && kRows >= kNarrowestWgmmaTile,
                                   Wgmma<kType, kRows>, MmaSync<kType, kRows>>;

}  // namespace thrud::cuda

// WarpSums for an fp8 weight and many rows of x on Hopper, where mma.sync cannot keep up with
// memory. Four warps multiply together, each its own rows of the weight, by x in shared memory.
#pragma once

#include "cuda/linear/sums.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace thrud::cuda::projection {

template <Dtype kType>
class WgmmaSums : public WarpSums<Fp8Codec<kType>, kWideXRows> {
  using Base = WarpSums<Fp8Codec<kType>, kWideXRows>;

 public:
  using Base::Base;
  static constexpr Role kXRole = Role::kXPanels;

  THRUD_DEVICE void add(const uint8_t* stage, int remaining) {
    const LinearTiles& tiles = this->tiles_;
    const int depth = lesser(tiles.depth, remaining);
    uint64_t x = ptx::swizzled_descriptor(ptx::shared_address(stage) + tiles.panels_at(),
                                          kPieceBytes, 8 * kBankBytes);
    ptx::publish_to_async_proxy();
#pragma unroll 1
    for (int first = 0; first < depth; first += kSlab) {
      add_slab(stage, first, x);
      x = ptx::advanced(x, kWideXRows * kBankBytes);
    }
  }

 private:
  static constexpr int kSteps = kSlab / kPieceBytes;  // A piece of the weight is one MMA's K.
  using Accumulator = float[kWideXRows / 2];

  THRUD_DEVICE Accumulator& accumulator(int row_tile) {
    return reinterpret_cast<Accumulator&>(this->sums_[row_tile]);
  }

  // x's order is fixed, so the four lanes of a row read the same piece and each picks its pairs.
  [[nodiscard]] THRUD_DEVICE ptx::Fragment decode(const uint8_t* stage, int row_tile,
                                                  int byte) const {
    const LinearTiles& tiles = this->tiles_;
    ptx::Fragment weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = lesser(this->row_of(2 * row_tile + half), tiles.rows - 1);
      const auto piece =
          Fp8Codec<kType>::load(stage + swizzled(row, tiles.weight_bytes(), byte), nullptr);
      weights.x[half] = piece.pair_in_eight(0, Base::quarter());
      weights.x[2 + half] = piece.pair_in_eight(1, Base::quarter());
    }
    return weights;
  }

  // One row tile is multiplied while the other is decoded.
  THRUD_DEVICE void add_slab(const uint8_t* stage, int first, uint64_t x) {
#pragma unroll
    for (int i = 0; i < Base::kRowTiles; ++i) {
      ptx::Fragment weights[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        weights[step] = decode(stage, i, first + step * kPieceBytes);
      }
      ptx::wgmma_begin();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        ptx::wgmma<kType>(accumulator(i), weights[step], ptx::advanced(x, 2 * step * kPieceBytes));
      }
      ptx::wgmma_commit();
    }
    ptx::wgmma_wait<0>();
#pragma unroll
    for (int i = 0; i < Base::kRowTiles; ++i) ptx::pin(accumulator(i));
  }
};

}  // namespace thrud::cuda::projection

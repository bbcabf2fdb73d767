// The product with a 16-bit weight, which goes from shared memory straight to mma.sync.
#pragma once

#include "cuda/linear/sums.cuh"

namespace thrud::cuda::projection {

template <Dtype kType, int kXRows>
class PlainSums : public WarpSums<PlainCodec<kType>, kXRows, false> {
  using Base = WarpSums<PlainCodec<kType>, kXRows, false>;

 public:
  using Base::Base;

  THRUD_DEVICE void add(const uint8_t* stage, int depth) {
    if (!this->has_tile(0)) return;
#pragma unroll 1
    for (int slab = this->part_; slab * kSlab < depth; slab += this->job_.tiles.split) {
      add_slab(ptx::shared_address(stage), 2 * kSlab * slab);
    }
  }

 private:
  // A row past the tile reads the last one. Its sums are never written out.
  THRUD_DEVICE void add_slab(ptx::SharedAddress stage, int first_byte) {
    const LinearTiles& tiles = this->job_.tiles;
    const StageLayout& layout = this->job_.stage;
    const int lane = ptx::lane_index();
#pragma unroll
    for (int piece = 0; piece < 2 * kSlab / kPieceBytes; piece += 2) {
      const int at = first_byte + piece * kPieceBytes;
      ptx::Fragment weights[Base::kRowTiles];
#pragma unroll
      for (int i = 0; i < Base::kRowTiles; ++i) {
        const int row = lesser(this->first_row_ + 16 * i + lane % 16, tiles.rows - 1);
        ptx::load_matrices<false, 4>(
            weights[i].x,
            stage + (swizzled(row, layout.weight_width, lane / 16 * kPieceBytes) ^ at));
      }
#pragma unroll
      for (int j = 0; j < Base::kXTiles; j += 2) {
        const int row = lesser(8 * j + lane / 16 * 8 + lane % 8, tiles.x_rows - 1);
        uint32_t x[4];
        ptx::load_matrices<false, 4>(
            x,
            stage + layout.x_at + (swizzled(row, layout.x_width, lane / 8 % 2 * kPieceBytes) ^ at));
#pragma unroll
        for (int i = 0; i < Base::kRowTiles; ++i) {
          ptx::mma<kType>(this->sums_[i] + 4 * j, weights[i], x[0], x[1]);
          ptx::mma<kType>(this->sums_[i] + 4 * j + 4, weights[i], x[2], x[3]);
        }
      }
    }
  }
};

}  // namespace thrud::cuda::projection

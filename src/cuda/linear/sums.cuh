// A warp's part of a pass: its weight rows are the MMA's 16 rows, and the rows of x its 8 columns.
#pragma once

#include "cuda/linear/codecs.cuh"
#include "cuda/linear/copy.cuh"

namespace thrud::cuda::projection {

template <class Codec, bool kWide>
class WarpSums {
 public:
  static constexpr WarpTile kTile = kWide ? kWideTile : kNarrowTile;
  static constexpr int kRowTiles = kTile.weight_rows / 16;
  static constexpr int kXTiles = kTile.x_rows / 8;

  THRUD_DEVICE explicit WarpSums(const LinearTiles& tiles)
      : tiles_(tiles),
        part_(ptx::warp_index() & (tiles.split - 1)),
        first_row_((ptx::warp_index() >> floor_log2(tiles.split)) * (16 * kRowTiles)) {}

  THRUD_DEVICE void clear() {
#pragma unroll
    for (auto& row_tile : sums_) {
#pragma unroll
      for (auto& tile : row_tile) tile[0] = tile[1] = tile[2] = tile[3] = 0;
    }
  }

  // Adds a stage that holds `depth` values of K. The sums of rows past the tile are never stored.
  THRUD_DEVICE void add(const uint8_t* stage, int depth) {
    if (first_row_ >= tiles_.rows) return;
#pragma unroll 1
    for (int first = 0; first < tiles_.depth; first += tiles_.split * kSlab) {
      const int slab = first + part_ * kSlab;
      if (slab >= depth) return;
      const int k = slab + quarter() * kLaneValues;
      Codec rows[2 * kRowTiles];
#pragma unroll
      for (int i = 0; i < 2 * kRowTiles; ++i) {
        const int row = within(row_of(i), tiles_.rows);
        rows[i] =
            Codec::load(stage + row * tiles_.weight_pitch() + k / 8 * Codec::kBits,
                        stage + tiles_.scales_at() + row * tiles_.scale_bytes() + k / kNvfp4Block);
      }
      const uint8_t* x = stage + tiles_.x_at() + k * 2;
      add_half(rows, 0, x);
      add_half(rows, 4, x + kPieceBytes);
    }
  }

  // Stores the sums for the next kSumRows rows of x as [part][row of x][weight row].
  THRUD_DEVICE void store_next(float* to) {
    const int pitch = tiles_.sum_pitch();
    const int stored = lesser(tiles_.x_rows, kSumRows);
    float* mine = to + (part_ * stored + 2 * quarter()) * pitch + row_of(0);
#pragma unroll
    for (int i = 0; i < 2 * kRowTiles; ++i) {
#pragma unroll
      for (int j = 0; j < kSumRows / 4; ++j) {
        const int x_row = j / 2 * 8 + j % 2;
        if (row_of(0) < tiles_.rows - 8 * i && 2 * quarter() < stored - x_row) {
          mine[x_row * pitch + 8 * i] = sums_[i / 2][j / 2][i % 2 * 2 + j % 2];
        }
      }
    }
    // Registers cannot be indexed by a loop's counter, so the later sums move down.
#pragma unroll
    for (auto& row_tile : sums_) {
#pragma unroll
      for (int j = 0; j < 4 * (kXTiles - 2); ++j)
        row_tile[j / 4][j % 4] = row_tile[j / 4 + 2][j % 4];
    }
  }

 private:
  static THRUD_DEVICE int quarter() { return ptx::lane_index() % 4; }
  static THRUD_DEVICE int group() { return ptx::lane_index() / 4; }
  static THRUD_DEVICE int within(int row, int rows) { return kWide ? row : lesser(row, rows - 1); }

  // This lane's row in the i-th eight.
  [[nodiscard]] THRUD_DEVICE int row_of(int i) const {
    const int spread = group() * Codec::kRowStep;
    return first_row_ + 8 * i + spread % 8 + spread / 8;
  }

  // Half of a slab is four pairs a lane: one load of each row of x, and two MMAs.
  THRUD_DEVICE void add_half(const Codec (&rows)[2 * kRowTiles], int first_pair, const uint8_t* x) {
    ptx::Fragment weights[2][kRowTiles];
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const int pair = first_pair + 2 * step;
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        const Codec& upper = rows[2 * i];
        const Codec& lower = rows[2 * i + 1];
        weights[step][i] = {
            {upper.pair(pair), lower.pair(pair), upper.pair(pair + 1), lower.pair(pair + 1)}};
      }
    }
#pragma unroll
    for (int j = 0; j < kXTiles; ++j) {
      const int row = within(8 * j + group(), tiles_.x_rows);
      const uint4 pairs = *reinterpret_cast<const uint4*>(x + row * tiles_.x_pitch());
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        ptx::mma<Codec::kType>(sums_[i][j], weights[0][i], pairs.x, pairs.y);
      }
#pragma unroll
      for (int i = 0; i < kRowTiles; ++i) {
        ptx::mma<Codec::kType>(sums_[i][j], weights[1][i], pairs.z, pairs.w);
      }
    }
  }

  const LinearTiles& tiles_;
  int part_;  // Which of the split's slabs it takes.
  int first_row_;
  float sums_[kRowTiles][kXTiles][4];
};

}  // namespace thrud::cuda::projection

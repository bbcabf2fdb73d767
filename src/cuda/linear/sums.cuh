// A warp's sums for a pass. Its weight rows are the MMA's 16 rows, and the rows of x its 8 columns.
#pragma once

#include "cuda/linear/codecs.cuh"
#include "cuda/linear/copy.cuh"
#include "cuda/linear/ring.cuh"

namespace thrud::cuda::projection {

// Each kind of product derives from this, and has an add(stage, depth) that multiplies a stage.
template <class WeightCodec, int kMostXRows, bool kWgmma>
class WarpSums {
 public:
  using Codec = WeightCodec;
  static constexpr LinearInstance kInstance{Codec::kFormat, kMostXRows, kWgmma};
  static constexpr int kTeamWarps = kInstance.team_warps();
  static constexpr int kRowTiles = kInstance.team_rows() / kTeamWarps / kMmaRows;
  static constexpr int kXTiles = kMostXRows / kMmaXRows;

  THRUD_DEVICE explicit WarpSums(const Job& job) : job_(job) {
    const int warp = ptx::uniform(ptx::warp_index());
    const int team = warp / kTeamWarps;
    const int across = (team >> floor_log2(job.tiles.split)) * kTeamWarps + warp % kTeamWarps;
    part_ = team & (job.tiles.split - 1);
    first_row_ = across * kRowTiles * kMmaRows;
  }

  THRUD_DEVICE void begin_pass(const Ring& /*ring*/) {
#pragma unroll
    for (auto& row_tile : sums_) {
#pragma unroll
      for (float& sum : row_tile) sum = 0;
    }
  }

  // Where the lane's first two sums go, in float2s. OutputColumn has the layout.
  [[nodiscard]] THRUD_DEVICE int place_of_sums() const {
    const int quad = part_ * job_.part_pitch + quarter() / 2 * job_.stage.sum_pitch;
    return static_cast<int>(ptx::here(2 * (quad + first_row_ + row_in_eight()) + quarter() % 2));
  }

  // Stores the sums for sum_rows rows of x.
  THRUD_DEVICE void store(float4* sums, int place, int first_x_row) const {
    auto* to = reinterpret_cast<float2*>(sums) + place;
#pragma unroll
    for (int j = 0; j < kXTiles; ++j) {
      const int x_row = kMmaXRows * j;
      if (kXTiles > 1 && (x_row < first_x_row || x_row >= first_x_row + job_.tiles.sum_rows))
        continue;
#pragma unroll
      for (int eight = 0; eight < 2 * kRowTiles; ++eight) {
        const float* two = sums_[eight / 2] + 4 * j + eight % 2 * 2;
        if (has_tile(eight / 2)) to[2 * 8 * eight] = {two[0], two[1]};
      }
      to += 2 * (kMmaXRows / kQuad) * job_.stage.sum_pitch;
    }
  }

 protected:
  static THRUD_DEVICE int group() { return ptx::lane_index() / 4; }

  static THRUD_DEVICE int row_in_eight() {
    const int spread = group() * Codec::kRowStep;
    return spread % 8 + spread / 8;
  }

  [[nodiscard]] THRUD_DEVICE bool has_tile(int i) const {
    return first_row_ + kMmaRows * i < job_.tiles.rows;
  }

  const Job& job_;
  int part_;  // Which of the split's slabs it takes.
  int first_row_;
  float sums_[kRowTiles][4 * kXTiles];
};

}  // namespace thrud::cuda::projection

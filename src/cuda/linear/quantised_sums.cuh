// The products with a quantised weight, which is decoded into registers a slab at a time. They hide
// the latency of each stage of that with many warps, so they keep their registers few.
#pragma once

#include "cuda/linear/block_scales.cuh"
#include "cuda/linear/sums.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace thrud::cuda::projection {

inline constexpr int kSlabMmas = kSlab / 16;

// 16 rows of a slab, ready for the MMAs.
struct DecodedTile {
  ptx::Fragment fragments[kSlabMmas];
  float scales[2];  // Of fp8's blocks, for the lane's upper and lower row.

  template <int kCount>
  THRUD_DEVICE void add_scaled(float* sums, const float (&unscaled)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] += unscaled[i] * scales[i % 4 / 2];
  }
};

template <class Codec, int kXRows, bool kWgmma>
class QuantisedSums : public WarpSums<Codec, kXRows, kWgmma> {
  using Base = WarpSums<Codec, kXRows, kWgmma>;

 public:
  using Base::Base;

  THRUD_DEVICE void begin_pass(const Ring& ring) {
    Base::begin_pass(ring);
    // A warp with no rows must still take part in a wgmma, so it repeats the first warp's.
    const int row = (this->has_tile(0) ? this->first_row_ : 0) + Base::row_in_eight();
    place_ = static_cast<int>(ptx::here(swizzled(row, kBankBytes, 0)));
    if constexpr (kValuesPerWord != 0) {
#pragma unroll
      for (int i = 0; i < 2 * Base::kRowTiles; ++i) {
        scale_places_[i] =
            static_cast<int>(ptx::here(place_of_scales(this->job_, ring, row + 8 * i)));
      }
    }
  }

 protected:
  // A float32 scale would not fit the pairs, so it multiplies a slab's sums.
  static constexpr bool kScalesSums = Codec::kFormat == WeightFormat::kFp8Blocks;

  [[nodiscard]] THRUD_DEVICE DecodedTile decode(const uint8_t* stage, uint32_t slab,
                                                int tile) const {
    constexpr uint32_t kSlabBytes = kSlab * Base::kInstance.bits() / 8;
    const uint32_t byte = slab * kSlabBytes;
    const uint8_t* panel = stage + byte / kBankBytes * this->job_.stage.panel_bytes;
    const uint32_t word = kScalesSums ? slab / (kFp8Block / kSlab) * kScaleWordBytes
                                      : slab * scale_word_stride(this->job_.problem.weight.format);
    DecodedTile decoded;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int eight = 2 * tile + half;
      const SlabRow row{panel + 8 * kBankBytes * eight,
                        static_cast<int>(place_ ^ byte % kBankBytes),
                        kValuesPerWord != 0 ? stage + word + scale_places_[eight] : nullptr};
      LanePairs pairs;
      Codec::template decode<kWgmma ? KOrder::kMma : KOrder::kByLane>(row, pairs);
#pragma unroll
      for (int i = 0; i < 2 * kSlabMmas; ++i)
        decoded.fragments[i / 2].x[i % 2 * 2 + half] = pairs[i];
      if constexpr (kScalesSums) decoded.scales[half] = *reinterpret_cast<const float*>(row.scales);
    }
    return decoded;
  }

  static constexpr int kXPanelBytes = kXRows * kBankBytes;

 private:
  static constexpr int kValuesPerWord = values_per_scale_word(Codec::kFormat);

  int place_;  // Of the lane's first row in a panel.
  int scale_places_[2 * Base::kRowTiles];
};

template <class Codec, int kXRows>
class MmaSyncSums : public QuantisedSums<Codec, kXRows, false> {
  using Base = QuantisedSums<Codec, kXRows, false>;

 public:
  using Base::Base;

  THRUD_DEVICE void add(const uint8_t* stage, int depth) {
    // Scaling the sums of many rows leaves no registers for two tiles at once.
    constexpr bool kOneAtATime = Base::kScalesSums && kXRows == kWideXRows;
    if (!kOneAtATime && this->has_tile(1)) return add_tiles<0, 2>(stage, depth);
    if (this->has_tile(0)) add_tiles<0, 1>(stage, depth);
    if (kOneAtATime && this->has_tile(1)) add_tiles<1, 1>(stage, depth);
  }

 private:
  template <int kFirst, int kTiles>
  THRUD_DEVICE void add_tiles(const uint8_t* stage, int depth) {
    const int own_x = swizzled(Base::group(), kBankBytes, 2 * kLaneValues * quarter());
#pragma unroll 1
    for (int slab = this->part_; slab * kSlab < depth; slab += this->job_.tiles.split) {
      DecodedTile tiles[kTiles];
#pragma unroll
      for (int i = 0; i < kTiles; ++i) tiles[i] = this->decode(stage, slab, kFirst + i);
      const uint8_t* rows = stage + this->job_.stage.x_at + slab * Base::kXPanelBytes;
#pragma unroll
      for (int j = 0; j < Base::kXTiles; ++j, rows += kMmaXRows * kBankBytes) {
        // This way out also keeps ptxas from loading all of x first, which spills.
        if (j >= 4 && j % 2 == 0 && kMmaXRows * j >= this->job_.tiles.x_rows) break;
        const uint4 x[] = {*reinterpret_cast<const uint4*>(rows + own_x),
                           *reinterpret_cast<const uint4*>(rows + (own_x ^ kPieceBytes))};
#pragma unroll
        for (int i = 0; i < kTiles; ++i) multiply(this->sums_[kFirst + i] + 4 * j, tiles[i], x);
      }
    }
  }

  static THRUD_DEVICE void multiply(float* sums, const DecodedTile& tile, const uint4 (&x)[2]) {
    float unscaled[4] = {};
#pragma unroll
    for (int i = 0; i < kSlabMmas; ++i) {
      const uint32_t* pairs = &x[i / 2].x + i % 2 * 2;
      ptx::mma<Codec::kType>(Base::kScalesSums ? unscaled : sums, tile.fragments[i], pairs[0],
                             pairs[1]);
    }
    if constexpr (Base::kScalesSums) tile.add_scaled(sums, unscaled);
  }
};

// For many rows of x on Hopper, where mma.sync cannot keep up with memory. Four warps multiply
// together, each its own rows of the weight, by x in shared memory.
template <class Codec, int kXRows>
class WgmmaSums : public QuantisedSums<Codec, kXRows, true> {
  using Base = QuantisedSums<Codec, kXRows, true>;

 public:
  using Base::Base;

  THRUD_DEVICE void add(const uint8_t* stage, int depth) {
    const uint64_t panels = ptx::swizzled_descriptor(
        ptx::shared_address(stage) + this->job_.stage.x_at, kPieceBytes, 8 * kBankBytes);
#pragma unroll 1
    for (int slab = this->part_; slab * kSlab < depth; slab += this->job_.tiles.split) {
      const DecodedTile tile = this->decode(stage, slab, 0);
      const uint64_t x = ptx::advanced(panels, slab * Base::kXPanelBytes);
      if constexpr (Base::kScalesSums) {
        // Half of x at a time, since a second set of all the sums would cost two warpgroups.
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          float unscaled[kXRows / 4];
          multiply<false>(unscaled, tile.fragments,
                          ptx::advanced(x, half * Base::kXPanelBytes / 2));
          tile.add_scaled(this->sums_[0] + half * kXRows / 4, unscaled);
        }
      } else {
        multiply<true>(this->sums_[0], tile.fragments, x);
      }
    }
  }

 private:
  template <bool kAdd, int kCount>
  static THRUD_DEVICE void multiply(float (&sums)[kCount],
                                    const ptx::Fragment (&weights)[kSlabMmas], uint64_t x) {
    ptx::wgmma_begin();
    ptx::wgmma<Codec::kType, kAdd>(sums, weights[0], x);
#pragma unroll
    for (int i = 1; i < kSlabMmas; ++i) {
      ptx::wgmma<Codec::kType>(sums, weights[i], ptx::advanced(x, 2 * i * kPieceBytes));
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
  }
};

}  // namespace thrud::cuda::projection

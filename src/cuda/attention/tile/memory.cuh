// A warpgroup's shared memory. plan/tile.h has its layout.
#pragma once

#include "cuda/attention/tile/alibi.cuh"
#include "cuda/attention/tile/softmax.cuh"
#include "cuda/attention/tile/streams.cuh"
#include "cuda/attention/tile/work.cuh"

namespace thrud::cuda {

// The tables, which come first.
template <class T, int kRows>
struct TileMemory {
  static constexpr TileShape kShape{T::kInstance, kRows, has_rings(ptx::kCapability)};
  using Stream = TileStream<Codec<T>, kShape>;

  Work work;
  View view;
  BadPages bad_pages;
  float2 head_scales;
  typename Stream::Barriers landed;
  RowTable<kRows> rows;
  [[no_unique_address]] std::conditional_t<T::kGeneral, Alibi<kRows>, NoAlibi> alibi;

  // That of a member of this warpgroup's team.
  THRUD_DEVICE TileMemory& member(int index, const TileLaunch& launch) {
    static_assert(sizeof(TileMemory) <= kShape.table_bytes());
    return *reinterpret_cast<TileMemory*>(reinterpret_cast<uint8_t*>(this) +
                                          (index - work.team().member) * launch.warpgroup_bytes);
  }

  // Of all the head's keys, and of all its values.
  [[nodiscard]] THRUD_DEVICE float2 scales() const {
    return T::kFormat == Format::kFp8 ? head_scales : float2{1, 1};
  }

  [[nodiscard]] THRUD_DEVICE SharedAddress queries() const { return at<kShape.table_bytes()>(); }
  [[nodiscard]] THRUD_DEVICE SharedAddress weights() const { return at<kShape.weights_at()>(); }
  [[nodiscard]] THRUD_DEVICE SharedAddress stream() const { return at<kShape.stream_at()>(); }

 private:
  template <int kOffset>
  [[nodiscard]] THRUD_DEVICE SharedAddress at() const {
    return ptx::shared_address(this) + kOffset;
  }
};

}  // namespace thrud::cuda

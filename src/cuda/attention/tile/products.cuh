// A tile's two products. The cache is unpacked a batch of fragments at a time, and three steps
// overlap: one batch is read from shared memory, the one before is unpacked, and the tensor cores
// multiply the one before that.
#pragma once

#include "cuda/attention/common/backends.cuh"
#include "cuda/attention/common/team.cuh"

namespace thrud::cuda {

template <int kFragments>
struct Batch {
  Fragment fragments[kFragments];
};

// A warp's 16 keys, 16 channels to a fragment.
template <class T, int kFragments>
struct KeyBatches {
  using Decoder = typename Codec<T>::Keys;
  using Stored = typename Decoder::template Stored<kFragments>;
  static constexpr int kCount = ceil_div(T::kKeyDim, 16 * kFragments);

  SharedAddress block;

  [[nodiscard]] THRUD_DEVICE Stored fetch(int batch) const {
    return Decoder::template fetch<false, kFragments>(block, batch);
  }

  THRUD_DEVICE static Batch<kFragments> widen(const Stored& stored) {
    Batch<kFragments> batch;
    Decoder::template widen<false>(batch.fragments, stored);
    return batch;
  }
};

// A warp's quarter of the channels of a tile's values, in slices of 16 channels, block by block.
template <class T, int kFragments, int kBlockPitch>
struct ValueBatches {
  using Decoder = typename Codec<T>::Values;
  static constexpr int kSlices = T::kOutputDim / kGroupChannels;
  static constexpr int kCount = kSlices * kTileBlocks / kFragments;

  // A run is the slices of one block that are in one batch.
  static constexpr int kRunSlices = lesser(kSlices, kFragments);
  static constexpr int kRunsInBatch = kFragments / kRunSlices;
  static constexpr int kRunsInBlock = kSlices / kRunSlices;

  struct Stored {
    typename Decoder::template Stored<kRunSlices> runs[kRunsInBatch];
  };

  SharedAddress tile;

  [[nodiscard]] THRUD_DEVICE Stored fetch(int batch) const {
    Stored stored;
#pragma unroll
    for (int i = 0; i < kRunsInBatch; ++i) {
      const int run = batch * kRunsInBatch + i;
      stored.runs[i] = Decoder::template fetch<true, kRunSlices>(
          tile + run / kRunsInBlock * kBlockPitch,
          Warpgroup::warp() * kRunsInBlock + run % kRunsInBlock);
    }
    return stored;
  }

  THRUD_DEVICE static Batch<kFragments> widen(const Stored& stored) {
    Batch<kFragments> batch;
#pragma unroll
    for (int i = 0; i < kRunsInBatch; ++i) {
      Fragment run[kRunSlices];
      Decoder::template widen<true>(run, stored.runs[i]);
#pragma unroll
      for (int j = 0; j < kRunSlices; ++j) batch.fragments[i * kRunSlices + j] = run[j];
    }
    return batch;
  }
};

// Calls multiply(i, fragments) for each batch of one of those, and waits for the products. Reading
// ahead takes more registers.
template <class Mma, bool kReadsAhead, class Batches, class Multiply>
THRUD_DEVICE void multiply_batches(const Batches& batches, const Multiply& multiply) {
  auto stored = batches.fetch(0);
#pragma unroll
  for (int i = 0; i < Batches::kCount; ++i) {
    if (!kReadsAhead && i > 0) stored = batches.fetch(i);
    auto batch = Batches::widen(stored);
#pragma unroll
    for (Fragment& fragment : batch.fragments) Mma::pin(fragment);
    if (kReadsAhead && i + 1 < Batches::kCount) stored = batches.fetch(i + 1);
    Mma::begin();
    multiply(i, batch.fragments);
    Mma::end();
  }
  Mma::drain();
}

// What the loop takes for two batches, addresses and counts.
inline constexpr int kWorkingRegisters = 60;

template <class T, int kRows, int kValuePitch, int kSpareRegisters>
class TileProducts {
 public:
  using Accumulator = float[kRows / 2];
  using Output = Accumulator[T::kOutputDim / kGroupChannels];

  THRUD_DEVICE static void multiply_keys(Accumulator& scores, SharedAddress block,
                                         SharedAddress rows) {
    using Layout = QueryOperand<kRows>;
    const auto q = Mma::template operand<Layout>(rows);
    multiply_batches<Mma, kReadsAhead>(Keys{block}, [&](int batch, const Fragment* keys) {
#pragma unroll
      for (int i = 0; i < kBatchFragments; ++i) {
        const int step = kBatchFragments * batch + i;
        if (16 * step >= T::kKeyDim) continue;
        Mma::template multiply<Layout, 1>(&scores, keys + i, q, step, step > 0);
      }
    });
    Mma::pin(scores);
  }

  THRUD_DEVICE static void multiply_values(Output& output, SharedAddress tile,
                                           SharedAddress weights) {
    constexpr int kRunSlices = Values::kRunSlices;
    const auto p = Mma::template operand<Operand<kRows>>(weights);
    pin(output);
    multiply_batches<Mma, kReadsAhead>(Values{tile}, [&](int batch, const Fragment* values) {
#pragma unroll
      for (int i = 0; i < Values::kRunsInBatch; ++i) {
        const int run = batch * Values::kRunsInBatch + i;
        Mma::template multiply<Operand<kRows>, kRunSlices>(
            output + run % Values::kRunsInBlock * kRunSlices, values + i * kRunSlices, p,
            run / Values::kRunsInBlock, true);
      }
    });
    pin(output);
  }

 private:
  using Mma = Backend<Codec<T>::kType, kRows>;
  static constexpr bool kReadsAhead =
      !Codec<T>::kSixteenBit && kSpareRegisters >= kWorkingRegisters;
  static constexpr int kBatchFragments =
      Codec<T>::kPacked || kSpareRegisters > kWorkingRegisters ? 4 : 2;
  using Keys = KeyBatches<T, kBatchFragments>;
  using Values = ValueBatches<T, kBatchFragments, kValuePitch>;

  THRUD_DEVICE static void pin(Output& output) {
#pragma unroll
    for (auto& slice : output) Mma::pin(slice);
  }
};

}  // namespace thrud::cuda

// Paged attention for a few query rows at a time: decoding, verifying drafts and short prompts.
//
// Keys and values are the MMA's register operand, so they are unpacked straight into it and never
// go back to shared memory. For each tile of 64 tokens, with the query rows as columns:
//
//   scores (tokens x rows)    = keys (tokens x channels)   q (channels x rows)      a warp: 16
//   tokens output (channels x rows) += values (channels x tokens) weights (tokens x rows)  a warp:
//   d / 4 channels
#pragma once

#include "cuda/attention/kernels.cuh"
#include "cuda/attention/pipeline.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/attention/work.cuh"
#include "cuda/launch.cuh"

namespace thrud::cuda {

template <Format kFormat, int kDim, int kRows>
class TileAttention {
 public:
  static constexpr TileShape kShape{kFormat, kDim, kRows};
  using Pages = Codec<kFormat, kDim>;

  struct Shared {
    Work work;
    View view;
    float value_unit;
    RowTable<kRows> rows;
  };
  static_assert(sizeof(Shared) <= kShape.static_bytes());

  THRUD_DEVICE TileAttention(const AttentionProblem& problem, Shared& shared, float* memory)
      : problem_(problem),
        piece_(shared.work.piece()),
        shared_(shared),
        memory_(memory),
        softmax_(shared.rows) {}

  THRUD_DEVICE void run(const TileLaunch& launch, const Partials& partials) {
    const View view = View::of(problem_, piece_);
    Queries<Pages, kDim, kRows, kBlockThreads> rows(problem_, piece_);
    Stream pipeline(problem_, piece_, view, shared_.view,
                    {ring(), launch.stages, launch.reads_once});
    const float value_unit = Pages::kUnit * problem_.cache.values.scale(piece_.head);
    pipeline.fill();
    shared_.rows.reset(problem_, piece_);
    rows.store(queries(), shared_.rows.maps);
    if (ptx::thread_index() == 0) {
      shared_.view = view;
      shared_.value_unit = value_unit;
    }
    Mma::publish_operand();
    __syncthreads();

    for (int tile = piece_.tiles.begin; tile < piece_.tiles.end; ++tile) {
      const int position = tile * kTileTokens + ptx::warp_index() * kBlockTokens;
      const bool at_edge = shared_.view.needs_mask(position, kBlockTokens);

      const SharedAddress keys = Stream::own_block(pipeline.wait());
      Scores scores = {};
      multiply_keys(scores, keys);
      softmax_.scale(scores, keys, problem_.softcap);
      __syncwarp();
      pipeline.release();
      if (at_edge) softmax_.mask(scores, position, step_start(), shared_.view.by_any);

      const SharedAddress values = pipeline.wait();
      if (at_edge) clear_unseen(Stream::own_block(values), position);
      softmax_.template update<Mma>(scores, output_, weights(), tile == piece_.tiles.begin);
      multiply_values(values);
      __syncthreads();
      pipeline.release();
    }
    write(partials, pipeline.met_bad_page() || piece_.request.broken);
  }

 private:
  static constexpr int kSlices = kDim / kGroupChannels;
  static constexpr int kBlockPitch = kShape.block_pitch();
  static constexpr int kQueryBytes = kShape.query_bytes();
  static constexpr int kWeightBytes = kShape.weight_bytes();
  static constexpr int kOutputPitch = kShape.output_pitch();
  using Mma = Backend<Pages::kType, kRows>;
  using Stream = Pipeline<Pages, kBlockPitch>;
  using Scores = float[kRows / 2];

  [[nodiscard]] THRUD_DEVICE SharedAddress queries() const { return ptx::shared_address(memory_); }
  [[nodiscard]] THRUD_DEVICE SharedAddress weights() const { return queries() + kQueryBytes; }
  [[nodiscard]] THRUD_DEVICE SharedAddress ring() const { return weights() + kWeightBytes; }
  [[nodiscard]] THRUD_DEVICE int step_start() const { return piece_.request.step_start(); }

  THRUD_DEVICE void multiply_keys(Scores& scores, SharedAddress block) const {
    Mma::pin(scores);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      Fragment keys[4];
      Pages::template load<false>(keys, block, slice);
      Mma::begin();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Mma::template multiply<1>(&scores, keys + i,
                                  queries() + (4 * slice + i) * Operand<kRows>::kStepBytes);
      }
      Mma::end();
    }
    Mma::drain();
    Mma::pin(scores);
  }

  THRUD_DEVICE void multiply_values(SharedAddress stage) {
#pragma unroll
    for (Scores& slice : output_) Mma::pin(slice);
#pragma unroll
    for (int block = 0; block < kBlockWarps; ++block) {
      Fragment values[kSlices];
      Pages::template load<true>(values, stage + block * kBlockPitch, ptx::warp_index());
      Mma::begin();
      Mma::template multiply<kSlices>(output_, values,
                                      weights() + block * Operand<kRows>::kStepBytes);
      Mma::end();
    }
    Mma::drain();
#pragma unroll
    for (Scores& slice : output_) Mma::pin(slice);
  }

  THRUD_DEVICE void clear_unseen(SharedAddress block, int position) const {
    if constexpr (!Pages::kPacked) {
      const int own = position + ptx::lane_index() % kBlockTokens;
      if (!shared_.view.by_any.contains(own, step_start())) Pages::clear_token(block);
    }
  }

  // Rows pass through shared memory, so that they leave in whole lines.
  THRUD_DEVICE void write(const Partials& partials, bool broken) {
    softmax_.share_sums();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) {
        const int channel =
            (ptx::warp_index() * kSlices + slice) * 16 + Pages::value_channel(accumulator_row(i));
        memory_[accumulator_column(i) * kOutputPitch + channel] = output_[slice][i];
      }
    }
    broken = __syncthreads_or(broken) != 0;

    const bool whole = piece_.count == 1;
    const bool leads = ptx::thread_index() % kOutputLanes == 0;
#pragma unroll 1
    for (int row = ptx::thread_index() / kOutputLanes; row < piece_.rows;
         row += kBlockThreads / kOutputLanes) {
      const float terms = broken ? NAN : softmax_.shared_sum(row);
      const auto denominator = Denominator::of(shared_.rows.anchors[row], terms);
      float factor = terms == 0 ? 0 : __fdividef(shared_.value_unit, terms);
      uint8_t* to = nullptr;
      if (whole) {
        const auto target = OutputRow::of(problem_, piece_, row);
        factor *= target.finish(problem_, denominator, leads);
        to = target.address(problem_);
      } else {
        const int64_t partial = piece_.partial_row(piece_.index) + row;
        if (leads) partials.denominators[partial] = denominator;
        to = reinterpret_cast<uint8_t*>(partials.outputs + partial * (kDim / 4));
      }
      store_row<kDim>(to, whole ? problem_.out.dtype : Dtype::kFp32, memory_ + row * kOutputPitch,
                      factor);
    }
    if (!whole && partials.counters != nullptr) merge_if_last(problem_, piece_, partials);
  }

  const AttentionProblem& problem_;
  const Piece& piece_;
  Shared& shared_;
  float* memory_;
  Softmax<Pages, kRows> softmax_;
  Scores output_[kSlices] = {};
};

template <Format kFormat, int kDim, int kRows>
__global__ void __launch_bounds__(kBlockThreads, TileShape{kFormat, kDim, kRows}.most_blocks())
    attend_tiles_kernel(const __grid_constant__ AttentionProblem problem,
                        const __grid_constant__ TileLaunch launch,
                        const __grid_constant__ Partials partials) {
  if constexpr (kRows <= kWidestMmaSyncTile || ptx::kHasWgmma) {
    using Attention = TileAttention<kFormat, kDim, kRows>;
    __shared__ typename Attention::Shared shared;
    extern __shared__ __align__(128) float memory[];

    Work& work = shared.work;
    work.start(problem, launch.schedule, [&](const Piece& piece) {
      prefetch_piece<typename Attention::Pages>(problem, piece, launch.prefetched_tiles);
    });
    if (ptx::thread_index() == kBlockThreads - 1) {
      partials.first_pieces[blockIdx.x] = work.has_piece() ? work.piece() : Piece{};
    }
    for (; work.has_piece(); work.advance(problem, launch.schedule)) {
      Attention(problem, shared, memory).run(launch, partials);
    }
    if (launch.clears_unowned_rows) clear_unowned_rows(problem);
  } else {
    __trap();  // The planner never picks it.
  }
}

template <Format kFormat, int kDim, size_t... kIndices>
void launch_tile_of(const AttentionProblem& problem, const TileLaunch& tile,
                    const Partials& partials, const Queue& queue,
                    std::index_sequence<kIndices...> /*row_tiles*/) {
  const int rows = tile.schedule.row_tile;
  const Grid grid{dim3(tile.schedule.workers), kBlockThreads,
                  TileShape{kFormat, kDim, rows}.dynamic_bytes(tile.stages)};
  ((rows == kRowTiles[kIndices] ? launch<attend_tiles_kernel<kFormat, kDim, kRowTiles[kIndices]>>(
                                      queue, grid, problem, tile, partials)
                                : void()),
   ...);
}

template <Format kFormat, int kDim>
void launch_tiles(const AttentionProblem& problem, const TileLaunch& tile, const Partials& partials,
                  const Queue& queue) {
  launch_tile_of<kFormat, kDim>(problem, tile, partials, queue,
                                std::make_index_sequence<std::size(kRowTiles)>());
}

}  // namespace thrud::cuda

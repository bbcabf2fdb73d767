// One piece of paged attention, for up to 64 query rows: decoding, verifying drafts, short prompts.
//
// Keys and values are the MMA's register operand, so they are unpacked straight into it and never
// go back to shared memory. For each tile of 64 tokens, with the query rows as columns:
//
//   scores (tokens x rows)    = keys (tokens x channels)   q (channels x rows)
//   output (channels x rows) += values (channels x tokens) weights (tokens x rows)
//
// Each of four warps has 16 tokens of the scores, and a quarter of the output's channels.
#pragma once

#include "cuda/attention/partials.cuh"
#include "cuda/attention/pipeline.cuh"
#include "cuda/attention/softmax.cuh"
#include "cuda/attention/work.cuh"

namespace thrud::cuda {

template <Format kFormat, int kDim, int kRows>
class TileAttention {
 public:
  static constexpr TileShape kShape{kFormat, kDim, kRows};
  using Pages = Codec<kFormat, kDim>;
  using Stream = Pipeline<Pages, kShape.block_pitch()>;

  struct Shared {
    Work work;
    View view;
    BadPages bad_pages;
    float value_unit;
    StageBarriers<kMaxStages> landed;
    RowTable<kRows> rows;
  };
  static_assert(sizeof(Shared) <= kShape.static_bytes());

  // Dynamic shared memory holds q, the weights and the stages.
  THRUD_DEVICE static Stream make_pipeline(const AttentionProblem& problem,
                                           const TileLaunch& launch, Shared& shared,
                                           const float* memory) {
    const SharedAddress stages =
        ptx::uniform(ptx::shared_address(memory) + kQueryBytes + kWeightBytes);
    return {{problem, shared.work.piece(), shared.view, shared.bad_pages},
            shared.landed,
            {stages, launch.stages, launch.reads_once}};
  }

  THRUD_DEVICE TileAttention(const AttentionProblem& problem, Stream& pipeline, Shared& shared,
                             float* memory)
      : problem_(problem),
        piece_(shared.work.piece()),
        pipeline_(pipeline),
        shared_(shared),
        memory_(memory),
        rows_(problem, piece_),
        softmax_(shared.rows) {}

  // All that follows from the piece and the page table alone.
  THRUD_DEVICE PageEntry prepare(const Partials& partials) {
    const View view = View::of(problem_, piece_);
    if (ptx::thread_index() == 0) shared_.view = view;
    const PageEntry entry = pipeline_.pages().restart(view);
    rows_.locate();
    shared_.rows.reset(problem_, piece_, partials);
    return entry;
  }

  THRUD_DEVICE void prefetch(int tiles) {
    pipeline_.pages().prefetch(tiles);
    rows_.prefetch();
  }

  // Reads q and starts on the cache. A barrier must follow.
  THRUD_DEVICE void begin() {
    rows_.start_loads();
    const float value_unit = Pages::kUnit * problem_.cache.values.scale(piece_.head);
    pipeline_.fill();
    rows_.store(queries(), shared_.rows.maps);
    if (ptx::thread_index() == 0) shared_.value_unit = value_unit;
    Mma::publish_operand();
  }

  THRUD_DEVICE void run(const Partials& partials) {
    // The widest tile has no registers to spare for copies.
    std::conditional_t<kHasSpareRegisters, const Range, const Range&> tiles = piece_.tiles;
    std::conditional_t<kHasSpareRegisters, const Range, const Range&> unmasked =
        shared_.view.by_all;
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      const int position = tile * kTileTokens + ptx::warp_index() * kBlockTokens;
      const bool at_edge = needs_mask(unmasked, position, kBlockTokens);

      const SharedAddress keys = pipeline_.own_block(pipeline_.wait());
      Scores scores;
      multiply_keys(scores, keys);
      softmax_.scale(scores, keys, problem_.softcap);
      __syncwarp();
      pipeline_.release();

      const SharedAddress values = pipeline_.wait();
      if (at_edge) mask(scores, pipeline_.own_block(values), position);
      softmax_.template update<Mma>(scores, output_, weights(), tile == tiles.begin);
      multiply_values(values);
      __syncthreads();
      pipeline_.release();
    }
    write(partials);
  }

 private:
  static constexpr int kSlices = kDim / kGroupChannels;
  static constexpr int kBlockPitch = kShape.block_pitch();
  static constexpr int kQueryBytes = kShape.query_bytes();
  static constexpr int kWeightBytes = kShape.weight_bytes();
  static constexpr int kOutputPitch = kShape.output_pitch();
  static constexpr bool kHasSpareRegisters = kRows * kDim < 64 * 256;
  using Mma = Backend<Pages::kType, kRows>;
  using Scores = float[kRows / 2];

  [[nodiscard]] THRUD_DEVICE SharedAddress queries() const { return weights() - kQueryBytes; }
  [[nodiscard]] THRUD_DEVICE SharedAddress weights() const {
    return pipeline_.start() - kWeightBytes;
  }

  // Calls use(i, fragments) for kBatches of them, each read from shared memory a batch ahead where
  // there are the registers for it.
  template <bool kTransposed, int kBatches, int kCount, class Fetch, class Use>
  THRUD_DEVICE static void in_batches(const Fetch& fetch, const Use& use) {
    constexpr bool kAhead = !Pages::kSixteenBit && kHasSpareRegisters;
    typename Pages::template Stored<kCount> stored = fetch(0);
#pragma unroll
    for (int i = 0; i < kBatches; ++i) {
      if (!kAhead && i > 0) stored = fetch(i);
      const auto current = stored;
      if (kAhead && i + 1 < kBatches) stored = fetch(i + 1);
      Fragment fragments[kCount];
      Pages::template widen<kTransposed>(fragments, current);
      Mma::begin();
      use(i, fragments);
      Mma::end();
    }
    Mma::drain();
  }

  THRUD_DEVICE void multiply_keys(Scores& scores, SharedAddress block) const {
    const auto q = Mma::operand(queries());
    in_batches<false, kSlices, 4>(
        [&](int slice) { return Pages::template fetch<false, 4>(block, slice); },
        [&](int slice, const Fragment* keys) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            Mma::template multiply<1>(&scores, keys + i, q, 4 * slice + i, slice + i > 0);
          }
        });
    Mma::pin(scores);
  }

  THRUD_DEVICE void multiply_values(SharedAddress stage) {
    const auto p = Mma::operand(weights());
    pin_output();
    in_batches<true, kBlockWarps, kSlices>(
        [&](int block) {
          return Pages::template fetch<true, kSlices>(stage + block * kBlockPitch,
                                                      ptx::warp_index());
        },
        [&](int block, const Fragment* values) {
          Mma::template multiply<kSlices>(output_, values, p, block, true);
        });
    pin_output();
  }

  THRUD_DEVICE void pin_output() {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) Mma::pin(output_[slice]);
  }

  THRUD_DEVICE void mask(Scores& scores, SharedAddress values, int position) {
    const int step_start = piece_.request.step_start();
    softmax_.mask(scores, position, step_start, shared_.view.by_any);
    if constexpr (!Pages::kPacked) {
      const int own = position + ptx::lane_index() % kBlockTokens;
      if (!shared_.view.by_any.contains(own, step_start)) Pages::clear_token(values);
    }
  }

  // Rows pass through shared memory, so that they leave in whole lines.
  THRUD_DEVICE void write(const Partials& partials) {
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
    __syncthreads();

    const bool broken = piece_.request.broken || shared_.bad_pages.any();
    const bool whole = piece_.count == 1;
    const bool leads = ptx::thread_index() % kOutputLanes == 0;
    const int rows = piece_.rows;
#pragma unroll 1
    for (int row = ptx::thread_index() / kOutputLanes; row < rows;
         row += kBlockThreads / kOutputLanes) {
      const Destination to = shared_.rows.destinations[row];
      const float terms = broken ? NAN : softmax_.shared_sum(row);
      const auto denominator = Denominator::of(shared_.rows.anchors[row], terms);
      float factor = terms == 0 ? 0 : __fdividef(shared_.value_unit, terms);
      if (whole) {
        factor *= to.row.finish(problem_, denominator, leads);
      } else if (leads) {
        partials.denominators[to.row.token] = denominator;
      }
      store_row<kDim>(to.address, whole ? problem_.out.dtype : Dtype::kFp32,
                      memory_ + row * kOutputPitch, factor);
    }
    if (!whole && partials.counters != nullptr) merge_if_last(problem_, piece_, partials);
  }

  const AttentionProblem& problem_;
  const Piece& piece_;
  Stream& pipeline_;
  Shared& shared_;
  float* memory_;
  Queries<Pages, kDim, kRows, kBlockThreads> rows_;
  Softmax<Pages, kRows> softmax_;
  Scores output_[kSlices] = {};
};

}  // namespace thrud::cuda

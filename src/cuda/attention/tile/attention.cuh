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

#include "cuda/attention/common/pipeline.cuh"
#include "cuda/attention/tile/alibi.cuh"
#include "cuda/attention/tile/partials.cuh"
#include "cuda/attention/tile/softmax.cuh"
#include "cuda/attention/tile/work.cuh"

namespace thrud::cuda {

template <class T, int kRows>
class TileAttention {
 public:
  static constexpr TileShape kShape{T::kInstance, kRows};
  static constexpr bool kGeneral = T::kGeneral;
  static constexpr int kOutputDim = T::kOutputDim;
  using Pages = Codec<T>;
  using Stream = Pipeline<Pages, kShape.block_pitch()>;

  struct Shared {
    Work work;
    View view;
    BadPages bad_pages;
    float value_unit;
    StageBarriers<kMaxStages> landed;
    RowTable<kRows> rows;
    [[no_unique_address]] std::conditional_t<kGeneral, Alibi<kRows>, NoAlibi> alibi;
  };
  static_assert(sizeof(Shared) <= kShape.table_bytes());

  THRUD_DEVICE static Stream make_pipeline(const AttentionProblem& problem,
                                           const TileLaunch& launch, Shared& shared) {
    return {{problem, shared.work.piece(), shared.view, shared.bad_pages},
            shared.landed,
            {ptx::shared_address(&shared) + kWeightsAt + kWeightBytes, launch.stages,
             launch.reads_once}};
  }

  THRUD_DEVICE TileAttention(const AttentionProblem& problem, const TileLaunch& launch,
                             Stream& pipeline, Shared& shared)
      : problem_(problem),
        launch_(launch),
        piece_(shared.work.piece()),
        team_(shared.work.team()),
        pipeline_(pipeline),
        shared_(shared),
        rows_(problem, piece_, team_),
        softmax_(shared.rows) {}

  // All that follows from the piece and the page table alone.
  THRUD_DEVICE PageEntry prepare(const Partials& partials) {
    const PageEntry entry = pipeline_.pages().restart();
    const View view = View::of(problem_, piece_);
    if (Warpgroup::thread() == 0) shared_.view = view;
    rows_.locate();
    shared_.rows.reset(problem_, piece_, partials, kGeneral ? kOutputDim : problem_.out.dim);
    pipeline_.pages().follow(entry, view);
    return entry;
  }

  THRUD_DEVICE void prefetch() {
    pipeline_.pages().prefetch(launch_.prefetched_tiles);
    rows_.prefetch();
  }

  // Reads q and starts on the cache. A barrier of the team must follow.
  THRUD_DEVICE void begin() {
    rows_.start_loads();
    const float value_unit = Pages::kUnit * problem_.cache.values.scale(piece_.head);
    pipeline_.fill();
    if (shared_.work.has_same_rows()) return;
    rows_.store(queries(), [&](int row, ScoreMap map) {
#pragma unroll 1
      for (int i = 0; i < team_.size; ++i) member(i).rows.maps[row] = map;
    });
    if constexpr (kGeneral) shared_.alibi.reset(problem_, piece_);
    if (Warpgroup::thread() == 0) shared_.value_unit = value_unit;
    Mma::publish_operand();
  }

  THRUD_DEVICE void run(const Partials& partials) {
    // Copies, where there are the registers for them.
    std::conditional_t<kHasSpareRegisters, const Range, const Range&> tiles = piece_.tiles;
    std::conditional_t<kHasSpareRegisters, const Range, const Range&> unmasked =
        shared_.view.by_all;
    const SharedAddress q = ptx::uniform(queries());
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      const int position = tile * kTileTokens + Warpgroup::warp() * kBlockTokens;
      const bool at_edge = needs_mask(unmasked, position, kBlockTokens);

      const SharedAddress keys = pipeline_.own_block(pipeline_.template wait<Part::kKey>());
      Scores scores;
      multiply_keys(scores, kTightOnOrin ? ptx::here(q) : q, keys);
      softmax_.scale(scores, keys, problem_.softcap);
      if constexpr (kGeneral) {
        if (problem_.rare.alibi_slopes != nullptr) shared_.alibi.apply(scores, position);
      }
      __syncwarp();
      pipeline_.template release<Part::kKey>();

      const SharedAddress values = pipeline_.template wait<Part::kValue>();
      if (at_edge) mask(scores, pipeline_.own_block(values), position);
      softmax_.template update<Mma>(scores, output_, weights(), tile == tiles.begin);
      multiply_values(values);
      Warpgroup::sync();
      pipeline_.template release<Part::kValue>();
    }
    write(partials);
  }

 private:
  static constexpr int kSlices = kOutputDim / kGroupChannels;  // A warp's, of 16 channels each.
  static constexpr int kBlockPitch = kShape.block_pitch();
  static constexpr int kWeightsAt = kShape.table_bytes() + kShape.query_bytes();
  static constexpr int kWeightBytes = kShape.weight_bytes();
  static constexpr int kOutputPitch = kShape.output_pitch();
  // On sm_87 these kernels would spill a register if they read ahead, or held addresses within q.
  static constexpr bool kTightOnOrin =
      ptx::kCapability == 87 && T::kFormat == Format::kFp8 && kOutputDim == 256 && kRows == 8;
  static constexpr bool kHasSpareRegisters = kRows * kOutputDim < 64 * 256 && !kTightOnOrin;
  using Mma = Backend<Pages::kType, kRows>;
  using Scores = float[kRows / 2];

  [[nodiscard]] THRUD_DEVICE Shared& member(int index) const {
    return *reinterpret_cast<Shared*>(reinterpret_cast<uint8_t*>(&shared_) +
                                      (index - team_.member) * launch_.warpgroup_bytes);
  }

  [[nodiscard]] THRUD_DEVICE SharedAddress queries() const {
    return ptx::shared_address(&member(0)) + kShape.table_bytes();
  }

  THRUD_DEVICE static float* finished_row(Shared& shared, int row) {
    return reinterpret_cast<float*>(&shared) + kWeightsAt / 4 + row * kOutputPitch;
  }

  [[nodiscard]] THRUD_DEVICE SharedAddress weights() const {
    return pipeline_.start() - kWeightBytes;
  }

  // Calls use(i, fragments) for kBatches of them, each read from shared memory a batch ahead where
  // there are the registers for it.
  template <class Decoder, bool kTransposed, int kBatches, int kCount, class Fetch, class Use>
  THRUD_DEVICE static void in_batches(const Fetch& fetch, const Use& use) {
    constexpr bool kAhead = !Pages::kSixteenBit && kHasSpareRegisters;
    auto stored = fetch(0);
#pragma unroll
    for (int i = 0; i < kBatches; ++i) {
      if (!kAhead && i > 0) stored = fetch(i);
      const auto current = stored;
      if (kAhead && i + 1 < kBatches) stored = fetch(i + 1);
      Fragment fragments[kCount];
      Decoder::template widen<kTransposed>(fragments, current);
      Mma::begin();
      use(i, fragments);
      Mma::end();
    }
    Mma::drain();
  }

  THRUD_DEVICE static void multiply_keys(Scores& scores, SharedAddress rows, SharedAddress block) {
    const auto q = Mma::template operand<QueryOperand<kRows>>(rows);
    in_batches<typename Pages::Keys, false, ceil_div(T::kKeyDim, kGroupChannels), 4>(
        [&](int slice) { return Pages::Keys::template fetch<false, 4>(block, slice); },
        [&](int slice, const Fragment* keys) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            if (16 * (4 * slice + i) >= T::kKeyDim) continue;
            Mma::template multiply<QueryOperand<kRows>, 1>(&scores, keys + i, q, 4 * slice + i,
                                                           slice + i > 0);
          }
        });
    Mma::pin(scores);
  }

  THRUD_DEVICE void multiply_values(SharedAddress stage) {
    const auto p = Mma::template operand<Operand<kRows>>(weights());
    pin_output();
    constexpr int kAtOnce = lesser(kSlices, 4);
    constexpr int kEach = kSlices / kAtOnce;  // Batches for each block of tokens.
    in_batches<typename Pages::Values, true, kTileBlocks * kEach, kAtOnce>(
        [&](int i) {
          return Pages::Values::template fetch<true, kAtOnce>(
              stage + i / kEach * kBlockPitch, Warpgroup::warp() * kEach + i % kEach);
        },
        [&](int i, const Fragment* values) {
          Mma::template multiply<Operand<kRows>, kAtOnce>(output_ + i % kEach * kAtOnce, values, p,
                                                          i / kEach, true);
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

  // Rows pass through shared memory, where the team adds them up and they leave in whole lines.
  THRUD_DEVICE void write(const Partials& partials) {
    softmax_.share_sums();
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) {
        const int channel =
            (Warpgroup::warp() * kSlices + slice) * 16 + Pages::value_channel(accumulator_row(i));
        finished_row(shared_, accumulator_column(i))[channel] = output_[slice][i];
      }
    }
    const Team team = team_;
    team.sync();
    // Only for racecheck, which can miss the first: see docs/kernels.md.
    if (team.size > 1) team.sync();

    bool broken = piece_.request.broken;
#pragma unroll 1
    for (int i = 0; i < team.size; ++i) broken |= member(i).bad_pages.any();
    const bool whole = piece_.count == 1;
    const int rows = piece_.rows;
#pragma unroll 1
    for (int row = team.thread() / kOutputLanes; row < rows; row += team.threads() / kOutputLanes) {
      write_row(row, team.size, whole, broken, partials);
    }
    if constexpr (!kGeneral) {
      if (!whole && partials.counters != nullptr)
        merge_if_last<kOutputDim>(problem_, piece_, partials, team);
    }
  }

  THRUD_DEVICE void write_row(int row, int members, bool whole, bool broken,
                              const Partials& partials) {
    Shared& first = member(0);
    Anchor anchor = first.rows.anchors[row];
    float terms = first.rows.terms(row);
    OutputSlice<T> sum(finished_row(first, row));
#pragma unroll 1
    for (int i = 1; i < members; ++i) {
      Shared& other = member(i);
      const Anchor own = anchor;
      anchor = Anchor::heavier<true>(own, other.rows.anchors[row]);
      const float kept = ptx::exp2_fast(own.over(anchor));
      const float added = ptx::exp2_fast(other.rows.anchors[row].over(anchor));
      terms = fmaf(terms, kept, other.rows.terms(row) * added);
      sum.blend(kept, OutputSlice<T>(finished_row(other, row)), added);
    }
    if (broken) terms = NAN;

    const Destination to = shared_.rows.destinations[row];
    const bool leads = ptx::lane_index() % kOutputLanes == 0;
    const auto denominator = Denominator::of(anchor, terms);
    float factor = terms == 0 ? 0 : __fdividef(shared_.value_unit, terms);
    if (whole) {
      factor *= to.row.finish(problem_, denominator, leads);
    } else if (leads) {
      partials.denominators[to.row.token] = denominator;
    }
    sum.store(to.address, whole ? problem_.out.dtype : Dtype::kFp32, problem_.out.dim, factor);
  }

  const AttentionProblem& problem_;
  const TileLaunch& launch_;
  const Piece& piece_;
  const Team& team_;
  Stream& pipeline_;
  Shared& shared_;
  Queries<T, kRows, QueryOperand<kRows>> rows_;
  Softmax<Pages, kRows> softmax_;
  Scores output_[kSlices] = {};
};

}  // namespace thrud::cuda

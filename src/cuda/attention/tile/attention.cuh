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

#include "cuda/attention/tile/products.cuh"
#include "cuda/attention/tile/results.cuh"

namespace thrud::cuda {

template <class T, int kRows>
class TileAttention {
 public:
  static constexpr bool kGeneral = T::kGeneral;
  static constexpr int kOutputDim = T::kOutputDim;
  using Memory = TileMemory<T, kRows>;
  using Stream = typename Memory::Stream;

  THRUD_DEVICE static Stream make_stream(const AttentionProblem& problem, const TileLaunch& launch,
                                         Memory& memory) {
    return {{problem, memory.work.piece(), memory.view, memory.bad_pages},
            memory.landed,
            memory.stream(),
            launch};
  }

  THRUD_DEVICE TileAttention(const AttentionProblem& problem, const TileLaunch& launch,
                             Stream& stream, Memory& memory)
      : problem_(problem),
        launch_(launch),
        piece_(memory.work.piece()),
        stream_(stream),
        memory_(memory),
        rows_(problem, piece_, memory.work.team(), leader().queries()) {}

  // All that follows from the piece and the page table alone.
  THRUD_DEVICE PageEntry prepare() {
    const PageEntry entry = stream_.pages().restart();
    const View view = View::of(problem_, piece_);
    if (Warpgroup::thread() == 0) memory_.view = view;
    rows_.locate();
    memory_.rows.reset(problem_, piece_);
    has_new_rows_ = !ptx::uniform(memory_.work.has_same_rows()) && rows_.has_rows();
    stream_.pages().follow(entry, view);
    return entry;
  }

  THRUD_DEVICE void prefetch() {
    stream_.pages().prefetch();
    rows_.prefetch();
  }

  THRUD_DEVICE void ask_for_rows() {
    if (has_new_rows_) rows_.start_loads();
  }

  // Starts on the cache, and makes q ready. A barrier of the team must follow.
  THRUD_DEVICE void begin() {
    constexpr bool kHasScales = T::kFormat == Format::kFp8;
    const float2 scales{key_scale<T>(problem_, piece_),
                        kHasScales ? problem_.cache.values.scale(piece_.head) : 1};

    // One tile before q, since other multiprocessors' loads of it would queue behind more. If there
    // are no more, the wait for q is a good time to say so.
    const int tiles = ptx::uniform(piece_.tiles.size());
    const int all = tiles > 0 ? launch_.tiles_in_flight : 0;
    const int early = tiles > 1 ? 1 : all;
    stream_.fill(early);
    if (has_new_rows_) convert_rows();
    stream_.fill(all - early);
    if constexpr (kGeneral) memory_.alibi.reset(problem_, piece_);
    if (kHasScales && Warpgroup::thread() == 0) memory_.head_scales = scales;
  }

  THRUD_DEVICE void run(const Partials& partials) {
    Output output = {};
    if (ptx::uniform(piece_.tiles.size() > 0)) attend(output);
    TileResults<T, kRows>(problem_, launch_, partials, memory_).write(output);
  }

 private:
  using Pages = Codec<T>;
  using Mma = Backend<Pages::kType, kRows>;
  using Scores = TileScores<Pages, kRows>;
  using Output = typename TileResults<T, kRows>::Output;
  static constexpr TileShape kShape = Memory::kShape;

  // What is left of a thread's registers beside its output, scores and sums. Stages need more of
  // the rest than a ring does, and mma.sync more than wgmma.
  static constexpr int kSpareRegisters = kShape.registers() - kRows -
                                         kRows * kOutputDim / kWarpgroupThreads -
                                         (kShape.has_ring() ? 0 : 12) - (ptx::kHasWgmma ? 0 : 12);
  static constexpr bool kHoldsAnchors = kSpareRegisters - kRows / 4 >= kWorkingRegisters;
  using Products = TileProducts<T, kRows, Stream::kValuePitch, kSpareRegisters>;

  [[nodiscard]] THRUD_DEVICE Memory& leader() const { return memory_.member(0, launch_); }

  [[nodiscard]] THRUD_DEVICE bool has_alibi() const {
    return kGeneral && problem_.rare.alibi_slopes != nullptr;
  }

  THRUD_DEVICE void convert_rows() {
    ScoreMap* maps = leader().rows.maps;
    rows_.convert([&](int row, float factor) { maps[row] = {factor, 0}; });
    if constexpr (Pages::kPacked) {
      rows_.find_offsets([&](int row, float offset) { maps[row].offset = offset; });
    }
    Mma::publish_operand();
  }

  THRUD_DEVICE void attend(Output& output) {
    Softmax<Pages, kRows, kHoldsAnchors> softmax(memory_.rows);
    const SharedAddress q = ptx::uniform(leader().queries());
    const float factor = shared_factor<Pages>(problem_, memory_.scales().x);
    const Range usual = usual_tiles();
    // The assembler moves rare code aside only if one comparison leads to it.
    const uint32_t usual_count = greater(usual.size(), 0);
    constexpr int kStep = Stream::Walk::kBackwards ? -1 : 1;
    const int end = ptx::uniform(kStep > 0 ? piece_.tiles.end : piece_.tiles.begin - 1);
    int tile = ptx::uniform(kStep > 0 ? piece_.tiles.begin : piece_.tiles.end - 1);

#pragma unroll 1
    do {
      mark<Path::kMainLoop>();
      const SharedAddress keys = stream_.await_keys();
      Scores scores;
      scores.read_scales(keys, factor);
      Products::multiply_keys(scores.products, keys, q);
      stream_.release_keys();

      const SharedAddress values = stream_.await_values();
      rarely_if<Path::kMainLoop>(static_cast<uint32_t>(tile - usual.begin) >= usual_count,
                                 [&] { adjust(scores, tile, usual.end >= 0, values); });
      softmax.template update<Mma>(scores, output, weights_of(tile));
      stream_.pass_barrier();

      Products::multiply_values(output, values, weights_of(tile));
      stream_.release_values();
      tile += kStep;
    } while (tile != end);
    mark<Path::kUsual>();
    softmax.share_sums();
  }

  // Those in which this warp's scores are just its products times the keys' scales. The end
  // is negative if it takes more than a mask to make any tile's.
  [[nodiscard]] THRUD_DEVICE Range usual_tiles() const {
    const ScoreMap* maps = leader().rows.maps;
    bool usual = problem_.softcap == 0 && !has_alibi();
#pragma unroll
    for (int first = 0; first < kRows; first += ptx::kWarpSize) {
      usual &= maps[lesser(first + ptx::lane_index(), kRows - 1)].factor == 1;
    }
    const Range seen = memory_.view.by_all;
    const int offset = Warpgroup::warp() * kBlockTokens;
    const int begin = (seen.begin - offset + kTileTokens - 1) >> 6;
    const int end = greater(seen.end - offset + kTileTokens - kBlockTokens, 0) >> 6;
    static_assert(kTileTokens == 1 << 6);
    return {ptx::uniform(begin), __all_sync(ptx::kAllLanes, usual) != 0 ? ptx::uniform(end) : -1};
  }

  THRUD_DEVICE void adjust(Scores& scores, int tile, bool has_plain_scores,
                           SharedAddress value_tile) {
    const int warp = Warpgroup::fresh_thread() / ptx::kWarpSize;
    const int position = tile * kTileTokens + warp * kBlockTokens;
    if (!has_plain_scores) transform(scores, position);
    if (!has_plain_scores && !ptx::uniform(needs_mask(memory_.view.by_all, position, kBlockTokens)))
      return;

    const Visible& by_any = memory_.view.by_any;
    const int step_start = piece_.request.step_start();
    const int own = position + accumulator_row(0);
    if (problem_.tree_mask == nullptr) {
      scores.mask(memory_.rows.visible, by_any, own, [](const Visible& visible, int at) {
        return (at >= visible.begin) & (at < visible.end);
      });
    } else {
      scores.mask(memory_.rows.visible, by_any, own,
                  [&](const Visible& visible, int at) { return visible.contains(at, step_start); });
    }
    if constexpr (!Pages::kPacked) {
      if (!by_any.contains(position + ptx::lane_index() % kBlockTokens, step_start)) {
        Pages::clear_token(value_tile + warp * Stream::kValuePitch);
      }
    }
  }

  THRUD_DEVICE void transform(Scores& scores, int position) {
    const ScoreMap* maps = leader().rows.maps;
    scores.apply_row_factors(maps);
    if (problem_.softcap != 0) {
      scores.change_each([&](float score, int i) {
        return capped(score + maps[accumulator_column(i)].offset, problem_.softcap);
      });
    }
    if constexpr (kGeneral) {
      if (!has_alibi()) return;
      scores.change_each(
          [&](float score, int i) { return memory_.alibi.biased(score, i, position); });
    }
  }

  [[nodiscard]] THRUD_DEVICE SharedAddress weights_of(int tile) const {
    return memory_.weights() + (kShape.has_ring() ? (tile & 1) * kShape.weight_bytes() : 0);
  }

  const AttentionProblem& problem_;
  const TileLaunch& launch_;
  const Piece& piece_;
  Stream& stream_;
  Memory& memory_;
  Queries<T, kRows, QueryOperand<kRows>> rows_;
  bool has_new_rows_ = false;
};

}  // namespace thrud::cuda

// The long-chunk kernel's ring of 16-bit tiles, and the warpgroup that fills it.
#pragma once

#include "cuda/attention/chunk/softmax.cuh"
#include "cuda/attention/chunk/work.cuh"
#include "cuda/attention/common/pipeline.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace thrud::cuda {

// A swizzled tile. The swizzle follows address bits, so the slots must lie on multiples of this.
inline constexpr int kSwizzleBytes = 1024;

// A span is the tiles that the readers multiply at once. Each span costs a round of barriers, so it
// is as long as the registers for its scores allow.
template <int kDim>
inline constexpr int kSpanTiles = kDim <= 128 ? 2 : 1;

// Step 2s is the keys of span s, and step 2s + 1 its values. A slot has PlainRows' layout.
template <Format kFormat, int kDim>
struct ChunkRing {
  static constexpr int kSpanTokens = kSpanTiles<kDim> * kTileTokens;
  static constexpr int kBlockBytes = kBlockTokens * kDim * 2;
  static constexpr int kTileBytes = kTileBlocks * kBlockBytes;
  static constexpr int kSlotBytes = kSpanTiles<kDim> * kTileBytes;
  static constexpr int kSlots = lesser(128 * 1024 / kSlotBytes, 8);
  static constexpr int kBytes = kSlots * kSlotBytes;
  using Work = ChunkWork<kDim, kSpanTiles<kDim>, kSlots>;

  ptx::PhaseBarrier filled[kSlots];
  ptx::PhaseBarrier emptied[kSlots];
  StageBarriers<kSlots / 2> landed;

  // For twice the spans that the slots hold, since a span's scales outlive its keys.
  static constexpr int kScales = format_info(kFormat).packed ? kSpanTokens : 1;
  alignas(16) float key_scales[kSlots][kScales];
  alignas(16) float value_scales[kSlots][kScales];

  THRUD_DEVICE void init() {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].init(kWarpgroupThreads);
      emptied[slot].init(kChunkReaders *
                         (all_lanes_release(slot) ? kWarpgroupThreads : kTileBlocks));
    }
  }

  // Each lane has read scales by itself, whose memory the filler will use again.
  THRUD_DEVICE static bool all_lanes_release(uint32_t step) {
    return format_info(kFormat).packed && step % 2 == 0;
  }

  THRUD_DEVICE static uint32_t slot_of(uint32_t step) { return step % kSlots; }
  THRUD_DEVICE static int round_of(uint32_t step) { return static_cast<int>(step / kSlots); }

  THRUD_DEVICE void wait_filled(uint32_t step) { filled[slot_of(step)].wait(round_of(step)); }
  THRUD_DEVICE void wait_emptied(uint32_t step) { emptied[slot_of(step)].wait(round_of(step) - 1); }

  // Each warp of the readers calls this.
  THRUD_DEVICE void release(uint32_t step) {
    if (all_lanes_release(step) || ptx::lane_index() == 0) emptied[slot_of(step)].arrive();
  }
};

// 16-bit pages are copied straight into the ring. Others land in stages of their own, and each warp
// unpacks its 16 tokens of each tile from there, with the codec that the tile kernel uses.
template <Format kFormat, int kDim>
class ChunkFiller {
 public:
  using Pages = Codec<Traits<kFormat, kDim>>;
  using Ring = ChunkRing<kFormat, kDim>;

  static constexpr bool kDirect = Pages::kSixteenBit;
  static constexpr int kBlockPitch = TileShape{Traits<kFormat, kDim>::kInstance, 0}.block_pitch();
  static constexpr int kStages = Ring::kSlots / 2;
  static constexpr int kTiles = kSpanTiles<kDim>;
  static constexpr int kStagingBytes = kDirect ? 0 : kStages * kTiles * kTileBlocks * kBlockPitch;

  // The stages follow the slots.
  THRUD_DEVICE ChunkFiller(const AttentionProblem& problem, typename Ring::Work& work, Ring& ring,
                           SharedAddress slots)
      : problem_(problem),
        work_(work),
        view_(work.view),
        ring_(ring),
        slots_(slots),
        pipeline_({problem, work.piece, work.view, work.bad_pages}, ring.landed,
                  {slots + Ring::kBytes, kStages, false}) {}

  // One piece.
  THRUD_DEVICE void run() {
    const uint32_t first = 2 * ptx::uniform(work_.spans.begin);
    const uint32_t end = 2 * ptx::uniform(work_.spans.end);
    if (first == end) return;
    pipeline_.pages().follow(pipeline_.pages().restart(), view_);
    if constexpr (!kDirect) pipeline_.fill(kStages);
#pragma unroll 1
    for (uint32_t step = first; step < end; step += 2) {
      const int position = work_.position_of(step / 2) + ptx::warp_index() * kBlockTokens;
      fill<Part::kKey>(step, position);
      fill<Part::kValue>(step + 1, position);
    }
  }

 private:
  using Unpacked = PlainRows<2 * kDim>;
  using Stream = Pipeline<Pages, kBlockPitch, kTiles>;

  // Here and below, `position` and `block` are those of the warp's block in the span's first tile.
  template <Part kPart>
  THRUD_DEVICE void fill(uint32_t step, int position) {
    const SharedAddress block = slots_ + Ring::slot_of(step) * Ring::kSlotBytes +
                                ptx::uniform(ptx::warp_index()) * Ring::kBlockBytes;
    if constexpr (kDirect) {
      copy<kPart>(step, position, block);
    } else {
      unpack<kPart>(step, position, block);
    }
  }

  [[nodiscard]] THRUD_DEVICE bool has_unseen(int position) const {
    return position < view_.by_any.begin ||
           position + (kTiles - 1) * kTileTokens + kBlockTokens > view_.by_any.end;
  }

  [[nodiscard]] THRUD_DEVICE bool own_token_is_seen(int position) const {
    const int own = position + ptx::lane_index() % kBlockTokens;
    return own >= view_.by_any.begin && own < view_.by_any.end;
  }

  THRUD_DEVICE void clear_unseen(int position, SharedAddress block) const {
    __syncwarp();
#pragma unroll 1
    for (int tile = 0; tile < kTiles; ++tile) {
      if (!own_token_is_seen(position + tile * kTileTokens)) {
        Unpacked::clear_token(block + tile * Ring::kTileBytes);
      }
    }
  }

  template <Part kPart>
  THRUD_DEVICE void copy(uint32_t step, int position, SharedAddress block) {
    ring_.wait_emptied(step);
    pipeline_.pages().template copy<kPart>(block, Ring::kTileBytes, nullptr, false);
    ptx::PhaseBarrier& filled = ring_.filled[Ring::slot_of(step)];
    if (kPart == Part::kValue && has_unseen(position)) {
      ptx::wait_for_all_copies();
      clear_unseen(position, block);
      filled.arrive();
    } else {
      filled.arrive_after_copies();
    }
    if constexpr (kPart == Part::kValue) pipeline_.pages().keep_ahead();
  }

  // Shared memory is busy with the readers' operands and slow to answer, so loads go ahead.
  template <Part kPart>
  THRUD_DEVICE void unpack(uint32_t step, int position, SharedAddress block) {
    using Decoder =
        std::conditional_t<kPart == Part::kKey, typename Pages::Keys, typename Pages::Values>;
    constexpr int kRowSlices = kDim / kGroupChannels;
    constexpr int kSlices = kTiles * kRowSlices;
    constexpr int kAhead = lesser(kSlices, Pages::kPacked || kSlices == 2 ? 2 : 1);
    const SharedAddress stored = pipeline_.own_block(pipeline_.template wait<kPart>());
    const auto fetch = [&](int slice) {
      return Decoder::template fetch<false, 4>(stored + slice / kRowSlices * Stream::kTileBytes,
                                               slice % kRowSlices);
    };
    typename Decoder::template Stored<4> words[kSlices];
#pragma unroll
    for (int slice = 0; slice < kAhead; ++slice) words[slice] = fetch(slice);
    ring_.wait_emptied(step);
    if constexpr (Pages::kPacked && kPart == Part::kKey) keep_scales(step / 2, position, stored);

    const SharedAddress row = block + Unpacked::matrix_row(0);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const int offset = slice / kRowSlices * Ring::kTileBytes + slice % kRowSlices * kSwizzleBytes;
      Fragment fragments[4];
      Decoder::template widen<false>(fragments, words[slice]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::store_matrices((row ^ i * 2 * kCopyBytes) + offset, fragments[i].x);
      }
      if (slice + kAhead < kSlices) words[slice + kAhead] = fetch(slice + kAhead);
    }
    if (!Pages::kPacked && kPart == Part::kValue && has_unseen(position)) {
      clear_unseen(position, block);
    }
    ring_.filled[Ring::slot_of(step)].arrive();
    __syncwarp();
    pipeline_.template release<kPart>();
  }

  // Half the lanes take the keys' scales, and half the values'.
  THRUD_DEVICE void keep_scales(uint32_t span, int position, SharedAddress keys) {
    const int token = Warpgroup::fresh_thread() % kBlockTokens;
    const bool of_key = (Warpgroup::fresh_thread() & kBlockTokens) == 0;
    auto& table = of_key ? ring_.key_scales : ring_.value_scales;
    float* own = table[Ring::slot_of(span)] + ptx::warp_index() * kBlockTokens + scale_place(token);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const float2 scales = Pages::scales(keys + tile * Stream::kTileBytes, token);
      const float value_scale = own_token_is_seen(position + tile * kTileTokens) ? scales.y : 0;
      own[tile * kTileTokens] = of_key ? scales.x * shared_factor<Pages>(problem_) : value_scale;
    }
  }

  const AttentionProblem& problem_;
  const typename Ring::Work& work_;
  const View& view_;
  Ring& ring_;
  SharedAddress slots_;
  Stream pipeline_;
};

}  // namespace thrud::cuda

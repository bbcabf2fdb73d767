// The long-chunk kernel's ring of 16-bit tiles, and the warpgroup that fills it.
#pragma once

#include "cuda/attention/common/pipeline.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace thrud::cuda {

inline constexpr int kChunkReaders = 2;  // Warpgroups, beside the one that fills the ring.

// A swizzled tile. The swizzle follows address bits, so the slots must lie on multiples of this.
inline constexpr int kSwizzleBytes = 1024;

// Step 2t is the keys of a piece's tile t, and step 2t + 1 its values. A slot has PlainRows'
// layout.
template <Format kFormat, int kDim>
struct ChunkRing {
  static constexpr int kSlots = kDim == 256 ? 4 : 8;
  static constexpr int kBlockBytes = kBlockTokens * kDim * 2;
  static constexpr int kSlotBytes = kTileBlocks * kBlockBytes;
  static constexpr int kBytes = kSlots * kSlotBytes;

  ptx::PhaseBarrier filled[kSlots];
  ptx::PhaseBarrier emptied[kSlots];
  StageBarriers<kSlots / 2> landed;

  // For twice the tiles that the slots hold, since a tile's scales outlive its keys.
  static constexpr int kScales = format_info(kFormat).packed ? kTileTokens : 1;
  alignas(8) float key_scales[kSlots][kScales];
  alignas(8) float value_scales[kSlots][kScales];

  BadPages bad_pages;

  THRUD_DEVICE void init() {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].init(kWarpgroupThreads);
      emptied[slot].init(kChunkReaders *
                         (all_lanes_release(slot) ? kWarpgroupThreads : kTileBlocks));
    }
    bad_pages = {};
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
// unpacks its 16 tokens from there, with the codec that the tile kernel uses.
template <Format kFormat, int kDim>
class ChunkFiller {
 public:
  using Pages = Codec<kFormat, kDim>;
  using Ring = ChunkRing<kFormat, kDim>;

  static constexpr bool kDirect = Pages::kSixteenBit;
  static constexpr int kBlockPitch = TileShape{kFormat, kDim, 0}.block_pitch();
  static constexpr int kStages = Ring::kSlots / 2;
  static constexpr int kStagingBytes = kDirect ? 0 : kStages * kTileBlocks * kBlockPitch;

  // The stages follow the slots.
  THRUD_DEVICE ChunkFiller(const AttentionProblem& problem, const Piece& piece, const View& view,
                           Ring& ring, SharedAddress slots)
      : piece_(piece),
        view_(view),
        ring_(ring),
        slots_(slots),
        pipeline_({problem, piece, view, ring.bad_pages}, ring.landed,
                  {slots + Ring::kBytes, kStages, false}) {}

  THRUD_DEVICE void run() {
    const auto steps = static_cast<uint32_t>(2 * piece_.tiles.size());
    if (steps == 0) return;
    pipeline_.pages().follow(pipeline_.pages().restart(), view_);
    if constexpr (!kDirect) pipeline_.fill();
#pragma unroll 1
    for (uint32_t step = 0; step < steps; step += 2) {
      const int tile = piece_.tiles.begin + static_cast<int>(step / 2);
      const int position = tile * kTileTokens + ptx::warp_index() * kBlockTokens;
      fill<Part::kKey>(step, position);
      fill<Part::kValue>(step + 1, position);
    }
  }

 private:
  using Unpacked = PlainRows<2 * kDim>;
  using Stream = Pipeline<Pages, kBlockPitch>;

  template <Part kPart>
  THRUD_DEVICE void fill(uint32_t step, int position) {
    const SharedAddress block =
        slots_ + Ring::slot_of(step) * Ring::kSlotBytes + ptx::warp_index() * Ring::kBlockBytes;
    if constexpr (kDirect) {
      copy<kPart>(step, position, block);
    } else {
      unpack<kPart>(step, position, block);
    }
  }

  [[nodiscard]] THRUD_DEVICE bool has_unseen(int position) const {
    return position < view_.by_any.begin || position + kBlockTokens > view_.by_any.end;
  }

  [[nodiscard]] THRUD_DEVICE bool own_token_is_seen(int position) const {
    const int own = position + ptx::lane_index() % kBlockTokens;
    return own >= view_.by_any.begin && own < view_.by_any.end;
  }

  THRUD_DEVICE void clear_unseen(int position, SharedAddress block) const {
    __syncwarp();
    if (!own_token_is_seen(position)) Unpacked::clear_token(block);
  }

  template <Part kPart>
  THRUD_DEVICE void copy(uint32_t step, int position, SharedAddress block) {
    ring_.wait_emptied(step);
    pipeline_.pages().template copy<kPart>(block, nullptr, false);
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
    constexpr int kSlices = kDim / kGroupChannels;
    constexpr int kAhead = lesser(kSlices, Pages::kPacked || kSlices == 2 ? 2 : 1);
    const SharedAddress stored = pipeline_.own_block(pipeline_.template wait<kPart>());
    typename Decoder::template Stored<4> words[kSlices];
#pragma unroll
    for (int slice = 0; slice < kAhead; ++slice)
      words[slice] = Decoder::template fetch<false, 4>(stored, slice);
    ring_.wait_emptied(step);
    if constexpr (Pages::kPacked && kPart == Part::kKey) keep_scales(step / 2, position, stored);

    const SharedAddress row = block + Unpacked::matrix_row(0);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      Fragment fragments[4];
      Decoder::template widen<false>(fragments, words[slice]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::store_matrices((row ^ i * 2 * kCopyBytes) + slice * kSwizzleBytes, fragments[i].x);
      }
      if (slice + kAhead < kSlices)
        words[slice + kAhead] = Decoder::template fetch<false, 4>(stored, slice + kAhead);
    }
    if (!Pages::kPacked && kPart == Part::kValue && has_unseen(position)) {
      clear_unseen(position, block);
    }
    ring_.filled[Ring::slot_of(step)].arrive();
    __syncwarp();
    pipeline_.template release<kPart>();
  }

  // Half the lanes take the keys' scales, and half the values'.
  THRUD_DEVICE void keep_scales(uint32_t tile, int position, SharedAddress keys) {
    const int token = Warpgroup::fresh_thread() % kBlockTokens;
    const float2 scales = Pages::scales(keys, token);
    const float value_scale = own_token_is_seen(position) ? scales.y : 0;
    const bool of_key = (Warpgroup::fresh_thread() & kBlockTokens) == 0;
    auto& table = of_key ? ring_.key_scales : ring_.value_scales;
    table[Ring::slot_of(tile)][ptx::warp_index() * kBlockTokens + token] =
        of_key ? scales.x : value_scale;
  }

  const Piece& piece_;
  const View& view_;
  Ring& ring_;
  SharedAddress slots_;
  Stream pipeline_;
};

}  // namespace thrud::cuda

// Paged attention for over 64 query rows on Hopper, where arithmetic is the limit and not memory.
//
// A block takes 128 query rows through the tiles of a piece. One warpgroup, the filler,
// unpacks each tile once into shared memory, and two readers take 64 rows each:
//
//   scores (rows x tokens)    = q (rows x channels)     keys (channels x tokens)
//   output (rows x channels) += weights (rows x tokens) values (tokens x channels)
//
// Blocks of a request start at the same tile, so all but the first find the cache in L2.
#pragma once

#include "cuda/attention/chunk/ring.cuh"
#include "cuda/attention/chunk/softmax.cuh"
#include "cuda/attention/common/output.cuh"
#include "cuda/attention/kernels.cuh"
#include "cuda/launch.cuh"

namespace thrud::cuda {

inline constexpr int kChunkRegisters = (kChunkReaders + 1) * 168;  // Of a thread of each warpgroup.
inline constexpr int kReaderRows = kChunkRows / kChunkReaders;

template <Format kFormat, int kDim>
struct ChunkShared {
  ChunkRing<kFormat, kDim> ring;
  typename ChunkRing<kFormat, kDim>::Work work;
  ChunkRow rows[kChunkRows];
};

template <Format kFormat, int kDim>
class ChunkReader {
 public:
  static constexpr int kQueryBytes = kReaderRows * kDim * 2;
  static constexpr int kOutputPitch = kDim + 8;

  // Of each thread. The filler gets the rest, and needs more for fp8's wider codes.
  static constexpr int kRegisters = kFormat == Format::kFp8 ? 216 : 224;

  THRUD_DEVICE ChunkReader(const AttentionProblem& problem, ChunkShared<kFormat, kDim>& shared,
                           uint8_t* memory)
      : problem_(problem), shared_(shared), memory_(memory) {}

  // One piece.
  THRUD_DEVICE void run(const Partials& partials) {
    prepare_rows();
    Softmax softmax(shared_.rows + warp_row(), problem_.softcap);
    if (ptx::uniform(shared_.work.spans.size() > 0)) attend(softmax);
    write(softmax, partials);
  }

 private:
  using Pages = Codec<Traits<kFormat, kDim>>;
  using Ring = ChunkRing<kFormat, kDim>;
  using Softmax = ChunkSoftmax<Pages, Ring::kSpanTokens>;
  using Scores = typename Softmax::Scores;
  using Weights = typename Softmax::Weights;
  using Query = Operand<kReaderRows>;

  // From registers q costs no shared-memory bandwidth, which is scarce here. This many fragments of
  // it, each of 16 channels, are held: as many as do not spill.
  static constexpr int kHeldQueries =
      kDim == 256 || (kDim == 128 && kFormat == Format::kFp8) ? 3 : 4;

  // Barriers, after the warpgroups' own: one for both readers, and one for each one's turn.
  static constexpr int kBothReaders = 1 + kMostWarpgroups;
  static constexpr int kFirstTurn = kBothReaders + 1;
  static constexpr int kReaderThreads = kChunkReaders * kWarpgroupThreads;

  THRUD_DEVICE static int warp_row() { return (ptx::warp_index() - kTileBlocks) * 16; }

  [[nodiscard]] THRUD_DEVICE SharedAddress queries() const {
    return start_ + reader_ * kQueryBytes;
  }

  [[nodiscard]] THRUD_DEVICE SharedAddress slot(uint32_t step) const {
    return start_ + kChunkReaders * kQueryBytes + Ring::slot_of(step) * Ring::kSlotBytes;
  }

  // The readers take turns, so that the tensor cores serve one while the other is in its softmax.
  THRUD_DEVICE void attend(Softmax& softmax) {
    Ring& ring = shared_.ring;
    const uint32_t first = ptx::uniform(shared_.work.spans.begin);
    const uint32_t end = ptx::uniform(shared_.work.spans.end);
    const Range whole = whole_spans();
    if (reader_ == 1) pass_turn();
    Scores scores;
    wait_for(2 * first);
    ptx::wgmma_begin();
    multiply_keys(scores, 2 * first);
    ptx::wgmma_wait<0>();
    for (uint32_t span = first; span < end; ++span) {
      ptx::pin(scores);
      ring.release(2 * span);
      const auto index = static_cast<int>(span);
      const SpanInputs inputs{ring.key_scales[Ring::slot_of(span)],
                              ring.value_scales[Ring::slot_of(span)],
                              index < whole.begin || index >= whole.end};
      Weights weights;
      softmax.update(scores, inputs, [&](int row) { return seen_by(row, span); }, output_, weights);

      // The last span multiplies its own keys again in vain: a branch would serialise the wgmmas.
      const uint32_t next = lesser(span + 1, end - 1);
      wait_for(greater(2 * next, 2 * span + 1));
      ptx::sync_threads(kFirstTurn + reader_, kReaderThreads);
      ptx::pin(output_);
      ptx::wgmma_begin();
      multiply_values(weights, 2 * span + 1);
      multiply_keys(scores, 2 * next);
      if (reader_ == 0 || span + 1 < end) pass_turn();
      ptx::wgmma_wait<1>();
      ring.release(2 * span + 1);
      ptx::wgmma_wait<0>();
      ptx::pin(output_);
    }
  }

  // The spans of which every row sees every token.
  [[nodiscard]] THRUD_DEVICE Range whole_spans() const {
    const Range& seen = shared_.work.view.by_all;
    const int first = shared_.work.spans.begin;
    const int start = shared_.work.position_of(first);
    return {ptx::uniform(first + ceil_div(greater(seen.begin - start, 0), Ring::kSpanTokens)),
            ptx::uniform(first + greater(seen.end - start, 0) / Ring::kSpanTokens)};
  }

  // For one of the warp's rows, counted from the span's first token.
  [[nodiscard]] THRUD_DEVICE Range seen_by(int row, uint32_t span) const {
    const Piece& piece = shared_.work.piece;
    const int token = place_of(problem_, piece, lesser(warp_row() + row, piece.rows - 1)).token;
    const Range seen = reach(problem_, piece.request, token, token);
    const int position = shared_.work.position_of(span);
    return {seen.begin - position, lesser(seen.end, shared_.work.view.by_any.end) - position};
  }

  THRUD_DEVICE void pass_turn() const { ptx::arrive_at(kFirstTurn + 1 - reader_, kReaderThreads); }

  THRUD_DEVICE void prepare_rows() {
    Piece own = shared_.work.piece;
    own.first_row += reader_ * kReaderRows;
    own.rows = lesser(own.rows - reader_ * kReaderRows, kReaderRows);
    const Team alone;
    Queries<Traits<kFormat, kDim>, kReaderRows, Query> rows(problem_, own, alone, queries());
    const auto kept = [&](int row) -> ChunkRow& {
      return shared_.rows[reader_ * kReaderRows + row];
    };
    rows.locate();
    rows.start_loads();
    const float shared =
        Pages::kPacked
            ? 1
            : shared_factor<Pages>(problem_, key_scale<Traits<kFormat, kDim>>(problem_, own));
    rows.convert(
        [&](int row, float factor) { kept(row) = {{factor * shared, 0}, Anchor::none()}; });
    if constexpr (Pages::kPacked) {
      rows.find_offsets([&](int row, float offset) { kept(row).map.offset = offset; });
    }
    ptx::publish_to_async_proxy();
    Warpgroup::sync();
    const int row = warp_row() % kReaderRows + ptx::lane_index() % 16;
#pragma unroll
    for (int i = 0; i < kHeldQueries; ++i) {
      ptx::load_matrices<false, 4>(held_queries_[i].x,
                                   queries() + Query::offset(row, 2 * i + ptx::lane_index() / 16));
    }
  }

  // Steps are filled in order, so this stands for the earlier ones too.
  THRUD_DEVICE void wait_for(uint32_t step) {
    shared_.ring.wait_filled(step);
    // Here, since the filler would have to wait for its stores first.
    ptx::publish_to_async_proxy();
  }

  THRUD_DEVICE void multiply_keys(Scores& scores, uint32_t step) {
    const uint64_t keys = ptx::swizzled_descriptor(slot(step), 16, Ring::kBlockBytes / 2);
    const uint64_t rows = ptx::matrix_descriptor(ptx::here(queries()), Query::kChunkBytes, 128);
    multiply_channels<false>(scores, rows, keys, 0);
#pragma unroll
    for (int i = 1; i < kDim / 16; ++i) multiply_channels<true>(scores, rows, keys, i);
    ptx::wgmma_commit();
  }

  // Channels 16i to 16i + 15.
  template <bool kAdd>
  THRUD_DEVICE void multiply_channels(Scores& scores, uint64_t rows, uint64_t keys, int i) const {
    const uint64_t b = ptx::advanced(keys, i / 4 * kSwizzleBytes + i % 4 * 32);
    if (i < kHeldQueries) {
      ptx::wgmma<Pages::kType, kAdd>(scores, held_queries_[i], b);
    } else {
      ptx::wgmma<Pages::kType, kAdd>(scores, ptx::advanced(rows, i * Query::kStepBytes), b);
    }
  }

  THRUD_DEVICE void multiply_values(const Weights& weights, uint32_t step) {
    const uint64_t values =
        ptx::swizzled_descriptor(slot(step), kSwizzleBytes, Ring::kBlockBytes / 2);
#pragma unroll
    for (int i = 0; i < Ring::kSpanTokens / 16; ++i) {
      ptx::wgmma<Pages::kType, true, true>(output_, weights[i],
                                           ptx::advanced(values, i * Ring::kBlockBytes));
    }
    ptx::wgmma_commit();
  }

  // A warp's rows pass through shared memory, so that they leave in whole lines.
  THRUD_DEVICE void write(const Softmax& softmax, const Partials& partials) {
    ptx::sync_threads(kBothReaders, kReaderThreads);
    const Piece& piece = shared_.work.piece;
    const bool broken = piece.request.broken || shared_.work.bad_pages.any();
    const bool is_partial = ptx::uniform(piece.count > 1);
    const int first_partial = piece.partial_row(piece.index) + warp_row();
    const float unit = Pages::kUnit * problem_.cache.values.scale(piece.head);
    float* rows = reinterpret_cast<float*>(memory_) + warp_row() * kOutputPitch;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = accumulator_row(2 * half);
      const float total = softmax.total(half);
      const int excess = is_partial ? partial_excess(peak_of(half)) : 0;
      if (warp_row() + row >= piece.rows) continue;
      const float terms = broken ? NAN : total;
      const auto denominator = Denominator::of(shared_.rows[warp_row() + row].anchor, terms);
      const bool speaks_for_row = ptx::lane_index() % 4 == 0;
      float factor = power_of_two(-excess);
      if (!is_partial) {
        const float kept = OutputRow::of(problem_, piece, warp_row() + row)
                               .finish(problem_, denominator, speaks_for_row);
        factor = terms == 0 ? 0 : kept * __fdividef(unit, terms);
      } else if (speaks_for_row) {
        partials.headers[first_partial + row] = {denominator, partial_unit(excess, terms, unit), 0};
      }
#pragma unroll
      for (int i = 2 * half; i < kDim / 2; i += 4) {
        // The values were unpacked in the order of the keys.
        const int word = accumulator_column(i) / 2;
        const int channel = 2 * (word / 8 * 8 + Pages::pair_in_word(word % 8));
        *reinterpret_cast<float2*>(rows + row * kOutputPitch + channel) = {output_[i] * factor,
                                                                           output_[i + 1] * factor};
      }
    }
    __syncwarp();
#pragma unroll 1
    for (int row = ptx::lane_index() / kOutputLanes; row < lesser(16, piece.rows - warp_row());
         row += ptx::kWarpSize / kOutputLanes) {
      uint4* partial = partials.packets + int64_t{first_partial + row} * (kDim / kPacketChannels);
      uint8_t* to = is_partial ? reinterpret_cast<uint8_t*>(partial)
                               : OutputRow::of(problem_, piece, warp_row() + row).address(problem_);
      OutputSlice<Traits<kFormat, kDim>>(rows + row * kOutputPitch)
          .store(to, is_partial ? Dtype::kFp16 : problem_.out.dtype, 1);
    }
  }

  // The largest output of one of the lane's two rows.
  [[nodiscard]] THRUD_DEVICE float peak_of(int half) const {
    float peak = 0;
#pragma unroll
    for (int i = 2 * half; i < kDim / 2; i += 4) {
      peak = fmaxf(peak, fmaxf(fabsf(output_[i]), fabsf(output_[i + 1])));
    }
    peak = fmaxf(peak, __shfl_xor_sync(ptx::kAllLanes, peak, 1));
    return fmaxf(peak, __shfl_xor_sync(ptx::kAllLanes, peak, 2));
  }

  const AttentionProblem& problem_;
  ChunkShared<kFormat, kDim>& shared_;
  uint8_t* memory_;
  int reader_ = ptx::uniform(ptx::thread_index() / kWarpgroupThreads - 1);
  SharedAddress start_ = ptx::uniform(ptx::shared_address(memory_));
  Fragment held_queries_[kHeldQueries];
  float output_[kDim / 2] = {};
};

template <Format kFormat, int kDim>
__global__ void __launch_bounds__(kChunkThreads, 1)
    attend_chunks_kernel(const __grid_constant__ AttentionProblem problem,
                         const __grid_constant__ TileLaunch launch,
                         const __grid_constant__ Partials partials) {
  if constexpr (ptx::kHasWgmma) {
    __shared__ ChunkShared<kFormat, kDim> shared;
    extern __shared__ __align__(kSwizzleBytes) uint8_t chunk_memory[];

    if (ptx::thread_index() == 0) shared.ring.init();
    ptx::take_turn();
    if (launch.clears_unowned_rows && clears_unowned_rows()) clear_unowned_rows(problem);
    __syncthreads();

    using Reader = ChunkReader<kFormat, kDim>;
    if (ptx::warp_index() < kTileBlocks) {
      ptx::give_up_registers<kChunkRegisters - kChunkReaders * Reader::kRegisters>();
      ChunkFiller<kFormat, kDim> filler(
          problem, shared.work, shared.ring,
          ptx::shared_address(chunk_memory) + kChunkReaders * Reader::kQueryBytes);
      for (bool first = true;
           shared.work.template take_next<false>(problem, launch, partials, first); first = false) {
        filler.run();
      }
    } else {
      ptx::claim_registers<Reader::kRegisters>();
      for (bool first = true;
           shared.work.template take_next<true>(problem, launch, partials, first); first = false) {
        Reader(problem, shared, chunk_memory).run(partials);
      }
    }
  } else {
    __trap();  // The planner never picks it.
  }
}

template <Format kFormat, int kDim>
void launch_chunks(const AttentionProblem& problem, const TileLaunch& tile,
                   const Partials& partials, const Queue& queue) {
  using Reader = ChunkReader<kFormat, kDim>;
  constexpr int kBytes = kChunkReaders * Reader::kQueryBytes + ChunkRing<kFormat, kDim>::kBytes +
                         ChunkFiller<kFormat, kDim>::kStagingBytes;
  constexpr int kHopperSharedBytes = 227 * 1024;
  static_assert(kBytes + sizeof(ChunkShared<kFormat, kDim>) <= kHopperSharedBytes);
  static_assert(kChunkRows * Reader::kOutputPitch * sizeof(float) <= kBytes);
  const int blocks = tile.has_block_for_each_item()
                         ? most_chunk_pieces(problem, tile.schedule.min_rows)
                         : tile.schedule.workers;
  launch<attend_chunks_kernel<kFormat, kDim>>(queue, {dim3(blocks), kChunkThreads, kBytes}, problem,
                                              tile, partials);
}

}  // namespace thrud::cuda

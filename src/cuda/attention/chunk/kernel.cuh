// Paged attention for long prompt chunks on Hopper, where arithmetic is the limit and not memory.
//
// A block takes 128 query rows through all the tiles that they see. One warpgroup unpacks each tile
// once into shared memory, and two others take 64 rows each:
//
//   scores (rows x tokens)    = q (rows x channels)     keys (channels x tokens)
//   output (rows x channels) += weights (rows x tokens) values (tokens x channels)
//
// Blocks of a request start at the same tile, so all but the first find the cache in L2.
#pragma once

#include "cuda/attention/chunk/ring.cuh"
#include "cuda/attention/chunk/softmax.cuh"
#include "cuda/attention/kernels.cuh"
#include "cuda/launch.cuh"
#include "plan/chunk_schedule.h"

namespace thrud::cuda {

inline constexpr int kChunkThreads = (kChunkReaders + 1) * kWarpgroupThreads;
inline constexpr int kReaderRows = kChunkRows / kChunkReaders;

template <Format kFormat, int kDim>
struct ChunkShared {
  ChunkRing<kFormat, kDim> ring;
  Piece piece;  // No rows if the block has no work.
  View view;
  ScoreMap maps[kChunkRows];
  Range seen[kChunkRows];
};

// Finds the block's piece. Its first warp calls this.
THRUD_DEVICE void find_chunk_piece(const AttentionProblem& problem, int min_rows, Piece& piece) {
  if (ptx::lane_index() == 0) piece.rows = 0;
  __syncwarp();
  int index = ptx::block_index();
  for (int first = 0; first < problem.requests && index >= 0; first += ptx::kWarpSize) {
    Request request{};
    if (first + ptx::lane_index() < problem.requests) {
      request = load_request(problem, first + ptx::lane_index());
    }
    const int own = chunk_pieces(problem, request, min_rows);
    int through = own;
    for (int distance = 1; distance < ptx::kWarpSize; distance *= 2) {
      const int earlier = __shfl_up_sync(ptx::kAllLanes, through, distance);
      if (ptx::lane_index() >= distance) through += earlier;
    }
    if (through - own <= index && index < through) {
      piece = chunk_piece(problem, request, index - (through - own));
    }
    index -= __shfl_sync(ptx::kAllLanes, through, ptx::kWarpSize - 1);
  }
  __syncwarp();
}

template <Format kFormat, int kDim>
class ChunkReader {
 public:
  static constexpr int kQueryBytes = kReaderRows * kDim * 2;
  static constexpr int kOutputPitch = kDim + 8;

  THRUD_DEVICE ChunkReader(const AttentionProblem& problem, ChunkShared<kFormat, kDim>& shared,
                           uint8_t* memory)
      : problem_(problem), shared_(shared), memory_(memory) {}

  THRUD_DEVICE void run() {
    prepare_rows();
    Softmax softmax;
    if (shared_.piece.tiles.size() > 0) {
      if constexpr (kHasSpareRegisters) {
        attend_overlapped(softmax);
      } else {
        attend_in_turns(softmax);
      }
    }
    write(softmax);
  }

 private:
  using Pages = Codec<kFormat, kDim>;
  using Ring = ChunkRing<kFormat, kDim>;
  using Softmax = ChunkSoftmax<Pages>;
  using Scores = typename Softmax::Scores;
  using Weights = typename Softmax::Weights;
  using Query = Operand<kReaderRows>;

  // From registers q costs no shared-memory bandwidth, which is the scarce thing here.
  static constexpr bool kHasSpareRegisters = kDim <= 128;
  static constexpr bool kHoldsQueries = kHasSpareRegisters;

  // Barriers: one for both readers, and for each its own and its turn.
  static constexpr int kBothReaders = 1;
  static constexpr int kFirstOwn = 2;
  static constexpr int kFirstTurn = kFirstOwn + kChunkReaders;
  static constexpr int kReaderThreads = kChunkReaders * kWarpgroupThreads;

  THRUD_DEVICE static int warp_row() { return (ptx::warp_index() - kTileBlocks) * 16; }

  [[nodiscard]] THRUD_DEVICE SharedAddress queries() const {
    return start_ + reader_ * kQueryBytes;
  }

  [[nodiscard]] THRUD_DEVICE SharedAddress slot(uint32_t step) const {
    return start_ + kChunkReaders * kQueryBytes + Ring::slot_of(step) * Ring::kSlotBytes;
  }

  // A tile's weights are made while the tensor cores have the next tile's keys, and that tile's
  // scores while they have the values.
  THRUD_DEVICE void attend_overlapped(Softmax& softmax) {
    Ring& ring = shared_.ring;
    const auto tiles = static_cast<uint32_t>(shared_.piece.tiles.size());
    Scores products;
    Scores scores;
    multiply_first_keys(products);
    ring.release(0);
    find_scores(softmax, scores, products, 0);
    for (uint32_t tile = 0; tile < tiles; ++tile) {
      const uint32_t next_keys = wait_for_next(tile, tiles);
      ptx::pin(scores);
      ptx::wgmma_begin();
      multiply_keys(products, next_keys);
      Weights weights;
      softmax.update(scores, output_, ring.value_scales[Ring::slot_of(tile)], problem_.softcap,
                     weights);
      ptx::pin(output_);
      ptx::wgmma_begin();
      multiply_values(weights, 2 * tile + 1);
      ptx::wgmma_wait<1>();
      ptx::pin(products);
      ring.release(2 * tile + 2);
      find_scores(softmax, scores, products, next_keys / 2);
      ptx::pin(scores);
      ptx::wgmma_wait<0>();
      ptx::pin(output_);
      ring.release(2 * tile + 1);
    }
  }

  THRUD_DEVICE void multiply_first_keys(Scores& products) {
    wait_for(0);
    ptx::wgmma_begin();
    multiply_keys(products, 0);
    ptx::wgmma_wait<0>();
    ptx::pin(products);
  }

  THRUD_DEVICE void find_scores(const Softmax& softmax, Scores& scores, const Scores& products,
                                uint32_t tile) const {
    softmax.scale(scores, products, shared_.maps + warp_row(),
                  shared_.ring.key_scales[Ring::slot_of(tile)], problem_.softcap);
    const int position = (shared_.piece.tiles.begin + static_cast<int>(tile)) * kTileTokens;
    if (needs_mask(shared_.view.by_all, position, kTileTokens)) {
      Softmax::mask(scores, position, shared_.seen + warp_row());
    }
  }

  // Waits for this tile's values and the next one's keys, and returns the step of those. The last
  // tile multiplies its own keys again for nothing: a branch would serialise the wgmmas.
  THRUD_DEVICE uint32_t wait_for_next(uint32_t tile, uint32_t tiles) {
    const uint32_t next_keys = 2 * lesser(tile + 1, tiles - 1);
    wait_for(greater(next_keys, 2 * tile + 1));
    return next_keys;
  }

  // The readers take turns, so that the tensor cores serve one while the other is in its softmax.
  THRUD_DEVICE void attend_in_turns(Softmax& softmax) {
    Ring& ring = shared_.ring;
    const auto tiles = static_cast<uint32_t>(shared_.piece.tiles.size());
    if (reader_ == 1) pass_turn();
    Scores scores;
    multiply_first_keys(scores);
    for (uint32_t tile = 0; tile < tiles; ++tile) {
      ptx::pin(scores);
      ring.release(2 * tile);
      find_scores(softmax, scores, scores, tile);
      Weights weights;
      softmax.update(scores, output_, ring.value_scales[Ring::slot_of(tile)], problem_.softcap,
                     weights);

      const uint32_t next_keys = wait_for_next(tile, tiles);
      ptx::sync_threads(kFirstTurn + reader_, kReaderThreads);
      ptx::pin(output_);
      ptx::wgmma_begin();
      multiply_values(weights, 2 * tile + 1);
      multiply_keys(scores, next_keys);
      if (reader_ == 0 || tile + 1 < tiles) pass_turn();
      ptx::wgmma_wait<1>();
      ring.release(2 * tile + 1);
      ptx::wgmma_wait<0>();
      ptx::pin(output_);
    }
  }

  THRUD_DEVICE void pass_turn() const { ptx::arrive_at(kFirstTurn + 1 - reader_, kReaderThreads); }

  THRUD_DEVICE void prepare_rows() {
    Piece own = shared_.piece;
    own.first_row += reader_ * kReaderRows;
    own.rows -= reader_ * kReaderRows;
    const Team alone;
    Queries<Pages, kDim, kReaderRows, Query> rows(problem_, own, alone);
    rows.locate();
    rows.start_loads();
    rows.store(queries(),
               [&](int row, ScoreMap map) { shared_.maps[reader_ * kReaderRows + row] = map; });
    if (const int row = ptx::thread_index() % kWarpgroupThreads; row < kReaderRows) {
      const int token = place_of(problem_, own, lesser(row, own.rows - 1)).token;
      shared_.seen[reader_ * kReaderRows + row] = reach(problem_, own.request, token, token);
    }
    ptx::publish_to_async_proxy();
    ptx::sync_threads(kFirstOwn + reader_, kWarpgroupThreads);
    if constexpr (kHoldsQueries) {
      const int row = warp_row() % kReaderRows + ptx::lane_index() % 16;
#pragma unroll
      for (int i = 0; i < kDim / 16; ++i) {
        ptx::load_matrices<false, 4>(
            held_queries_[i].x, queries() + Query::offset(row, 2 * i + ptx::lane_index() / 16));
      }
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
    if constexpr (kHoldsQueries) {
      ptx::wgmma<Pages::kType, kAdd>(scores, held_queries_[i], b);
    } else {
      ptx::wgmma<Pages::kType, kAdd>(scores, ptx::advanced(rows, i * Query::kStepBytes), b);
    }
  }

  THRUD_DEVICE void multiply_values(const Weights& weights, uint32_t step) {
    const uint64_t values =
        ptx::swizzled_descriptor(slot(step), kSwizzleBytes, Ring::kBlockBytes / 2);
#pragma unroll
    for (int i = 0; i < kTileTokens / 16; ++i) {
      ptx::wgmma<Pages::kType, true, true>(output_, weights[i],
                                           ptx::advanced(values, i * Ring::kBlockBytes));
    }
    ptx::wgmma_commit();
  }

  // A warp's rows pass through shared memory, so that they leave in whole lines.
  THRUD_DEVICE void write(const Softmax& softmax) {
    ptx::sync_threads(kBothReaders, kReaderThreads);
    const Piece& piece = shared_.piece;
    const bool broken = piece.request.broken || shared_.ring.bad_pages.any();
    const float unit = Pages::kUnit * problem_.cache.values.scale(piece.head);
    float* rows = reinterpret_cast<float*>(memory_) + warp_row() * kOutputPitch;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = accumulator_row(2 * half);
      const float total = softmax.total(half);
      if (warp_row() + row >= piece.rows) continue;
      const float terms = broken ? NAN : total;
      const float kept = OutputRow::of(problem_, piece, warp_row() + row)
                             .finish(problem_, Denominator::of(softmax.anchor(half), terms),
                                     ptx::lane_index() % 4 == 0);
      const float factor = terms == 0 ? 0 : kept * __fdividef(unit, terms);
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
      OutputSlice<kDim>(rows + row * kOutputPitch)
          .template store<kFormat>(
              OutputRow::of(problem_, piece, warp_row() + row).address(problem_),
              problem_.out.dtype, 1);
    }
  }

  const AttentionProblem& problem_;
  ChunkShared<kFormat, kDim>& shared_;
  uint8_t* memory_;
  int reader_ = ptx::uniform(ptx::thread_index() / kWarpgroupThreads - 1);
  SharedAddress start_ = ptx::uniform(ptx::shared_address(memory_));
  Fragment held_queries_[kHoldsQueries ? kDim / 16 : 1];
  float output_[kDim / 2] = {};
};

template <Format kFormat, int kDim>
__global__ void __launch_bounds__(kChunkThreads, 1)
    attend_chunks_kernel(const __grid_constant__ AttentionProblem problem, int min_rows) {
  if constexpr (ptx::kHasWgmma) {
    __shared__ ChunkShared<kFormat, kDim> shared;
    extern __shared__ __align__(kSwizzleBytes) uint8_t chunk_memory[];

    if (ptx::thread_index() == 0) shared.ring.init();
    ptx::take_turn();
    if (ptx::warp_index() == 0) {
      find_chunk_piece(problem, min_rows, shared.piece);
      if (ptx::lane_index() == 0 && shared.piece.rows > 0) {
        shared.view = View::without_tree(problem, shared.piece);
      }
    }
    __syncthreads();
    if (shared.piece.rows == 0) return;

    using Reader = ChunkReader<kFormat, kDim>;
    constexpr int kReaderRegisters = format_info(kFormat).packed ? 232 : 216;
    if (ptx::warp_index() < kTileBlocks) {
      ptx::give_up_registers<504 - kChunkReaders * kReaderRegisters>();
      ChunkFiller<kFormat, kDim>(
          problem, shared.piece, shared.view, shared.ring,
          ptx::shared_address(chunk_memory) + kChunkReaders * Reader::kQueryBytes)
          .run();
    } else {
      ptx::claim_registers<kReaderRegisters>();
      Reader(problem, shared, chunk_memory).run();
    }
  } else {
    __trap();  // The planner never picks it.
  }
}

template <Format kFormat, int kDim>
void launch_chunks(const AttentionProblem& problem, int min_rows, const Queue& queue) {
  using Reader = ChunkReader<kFormat, kDim>;
  constexpr int kBytes = kChunkReaders * Reader::kQueryBytes + ChunkRing<kFormat, kDim>::kBytes +
                         ChunkFiller<kFormat, kDim>::kStagingBytes;
  constexpr int kHopperSharedBytes = 227 * 1024;
  static_assert(kBytes + sizeof(ChunkShared<kFormat, kDim>) <= kHopperSharedBytes);
  static_assert(kChunkRows * Reader::kOutputPitch * sizeof(float) <= kBytes);
  launch<attend_chunks_kernel<kFormat, kDim>>(
      queue, {dim3(most_chunk_pieces(problem, min_rows)), kChunkThreads, kBytes}, problem,
      min_rows);
}

}  // namespace thrud::cuda

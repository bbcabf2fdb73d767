// One block's share of out = x weight^T. core/linear_tiles.h describes the tiles.
#pragma once

#include "cuda/linear/output.cuh"
#include "cuda/linear/sums.cuh"

namespace thrud::cuda::projection {

// The same tiles, with what the compiler may know of them.
template <class Codec, bool kWide>
THRUD_DEVICE LinearTiles with_constants(LinearTiles tiles) {
  tiles.bits = Codec::kBits;
  tiles.wide = kWide;
  if constexpr (kWide) {
    tiles.depth = least_depth(Codec::kBits);
    tiles.split = kInvariantSplit;
  }
  return tiles;
}

// wait_for_inputs() returns once x, and a weight that is not constant, may be read.
template <class Codec, bool kWide, class Wait>
THRUD_DEVICE void project(const Job& job, int block, int first_x_row, const Wait& wait_for_inputs) {
  extern __shared__ __align__(128) uint8_t memory[];
  using Sums = WarpSums<Codec, kWide>;
  const LinearTiles tiles = with_constants<Codec, kWide>(job.tiles);
  const Ring<Codec::kBits> ring(job, tiles, memory, block, first_x_row);

  // The next kernel starts late, so that its first copies keep memory busy while this one ends.
  int steps_until_successor = ring.steps() - tiles.lead;
  if (steps_until_successor < 0) ptx::let_successor_start();

  const bool constant = job.problem.weight.constant;
  Step requested = ring.first();
  if (constant) {
    Step step = requested;
#pragma unroll 1
    for (int i = 0; i < tiles.stages && ring.has(step); ++i, step = ring.after(step)) {
      ring.request_weight(step);
    }
  }
  wait_for_inputs();
#pragma unroll 1
  for (int i = 0; i < tiles.stages; ++i, requested = ring.after(requested)) {
    ring.request(requested, !constant);
  }

  Sums sums(tiles);
  Step step = ring.first();
  const auto refill_and_advance = [&] {
    ring.request(requested, true);
    requested = ring.after(requested);
    step = ring.after(step);
  };
  while (ring.has(step)) {
    const OutputColumn<Codec> column(job, tiles, step.first_row, ring.rows_of(step));
    sums.clear();
    for (;; refill_and_advance()) {
      if (steps_until_successor-- == 0) ptx::let_successor_start();
      ring.wait_for_oldest();
      sums.add(ring.stage_of(step), lesser(tiles.depth, job.problem.weight.k - step.first_k));
      __syncthreads();
      if (ring.ends_pass(step)) break;
    }

    auto* stored = reinterpret_cast<float*>(ring.stage_of(step));
#pragma unroll 1
    for (int row = 0; row < ring.x_rows(); row += kSumRows) {
      sums.store_next(stored);
      __syncthreads();
      column.write(stored, first_x_row + row, lesser(ring.x_rows() - row, kSumRows));
      __syncthreads();
    }
    refill_and_advance();
  }
}

}  // namespace thrud::cuda::projection

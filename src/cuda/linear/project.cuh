// One block's share of out = x weight^T. core/linear_tiles.h describes the tiles.
#pragma once

#include "cuda/linear/output.cuh"
#include "cuda/linear/sums.cuh"

namespace thrud::cuda::projection {

template <int kBits>
THRUD_DEVICE void copy_weight(const Job& job, Ring& ring) {
  const Weight& weight = job.problem.weight;
  const LinearTiles& tiles = job.tiles;
  const Operand<Role::kWeight> values{weight.values, weight.k / 8 * kBits, 0, tiles.weight_bytes()};
  const Operand<Role::kBlockScales> scales{weight.block_scales, weight.k / kNvfp4Block,
                                           tiles.scales_at(), tiles.scale_bytes()};
  while (!ring.done()) {
    const ptx::SharedAddress stage = ptx::shared_address(ring.stage());
    ring.wait_until_empty();
    values.copy(stage, ring.first_row(), ring.rows(), ring.step());
    if constexpr (kBits == 4) scales.copy(stage, ring.first_row(), ring.rows(), ring.step());
    ring.fill_and_advance(values.aligned() && (kBits != 4 || scales.aligned()));
  }
}

template <Role kRole>
THRUD_DEVICE void copy_x(const Job& job, Ring& ring, int first_x_row, int x_rows) {
  const LinearTiles& tiles = job.tiles;
  const Operand<kRole> x{job.problem.x, 2 * job.problem.weight.k,
                         kRole == Role::kXPanels ? tiles.panels_at() : tiles.x_at(),
                         tiles.x_bytes()};
  while (!ring.done()) {
    ring.wait_until_empty();
    x.copy(ptx::shared_address(ring.stage()), first_x_row, x_rows, ring.step());
    ring.fill_and_advance(x.aligned());
  }
}

template <class Sums>
THRUD_DEVICE void multiply(const Job& job, Ring& ring, int first_x_row, int x_rows) {
  const auto meet = [] { ptx::sync_threads(1, kSummingThreads); };
  using Codec = typename Sums::Codec;
  Sums sums(job.tiles);
  while (!ring.done()) {
    OutputColumn<Codec>(job, ring).prefetch();
    sums.clear();
    for (;; ring.empty_and_advance()) {
      // The next kernel starts late, so that its first copies keep memory busy while this one ends.
      if (ring.near_end()) ptx::let_successor_start();
      ring.wait_until_filled();
      sums.add(ring.stage(), job.problem.weight.k - ring.step() * job.tiles.depth);
      if (ring.ends_pass()) break;
    }

    OutputColumn<Codec> column(job, ring);
    column.load();
    auto* stored = reinterpret_cast<float*>(ring.stage());
#pragma unroll 1
    for (int row = 0; row < x_rows; row += kSumRows) {
      meet();
      sums.store_next(stored);
      meet();
      column.write(stored, first_x_row + row, lesser(x_rows - row, kSumRows));
      if constexpr (Sums::kXRows == kSumRows) break;
    }
    ring.empty_and_advance();
  }
}

template <class Sums>
THRUD_DEVICE void project(const Job& job, int block, int first_x_row, RingBarriers& barriers) {
  extern __shared__ __align__(128) uint8_t memory[];
  const uint32_t gap =
      Sums::kXRole == Role::kXPanels ? -ptx::shared_address(memory) % kPanelAlignment : 0;
  Ring ring(job, block, memory + gap, barriers);
  const int x_rows = lesser(job.tiles.x_rows, job.problem.rows - first_x_row);
  const int copier = ptx::uniform(ptx::thread_index() - kSummingThreads);
  if (copier < 0) {
    ptx::wait_for_predecessor();
    multiply<Sums>(job, ring, first_x_row, x_rows);
  } else if (copier < kCopyingThreads) {
    if (!job.problem.weight.constant) ptx::wait_for_predecessor();
    copy_weight<Sums::Codec::kBits>(job, ring);
  } else {
    ptx::wait_for_predecessor();
    copy_x<Sums::kXRole>(job, ring, first_x_row, x_rows);
  }
  ptx::wait_for_all_copies();
}

}  // namespace thrud::cuda::projection

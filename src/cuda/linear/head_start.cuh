// A block needs a microsecond to set up its ring and make its first request. So that memory is not
// idle until then, its first instructions prefetch the beginning of its rows into L2.
#pragma once

#include <bit>

#include "cuda/linear/job.h"
#include "cuda/ptx/memory.cuh"

namespace thrud::cuda::projection {

// It is small and is the kernel's first parameter, since each further line of them is a cache miss.
// A prefetch cannot leave stale data, so this need not wait for the previous kernel.
class HeadStart {
 public:
  HeadStart(const Job& job, const LinearInstance& instance)
      : values_(job.problem.weight.values),
        columns_each_(job.columns_each),
        longer_blocks_(job.longer_blocks),
        last_row_(job.problem.weight.n - 1),
        rows_(job.tiles.rows),
        pass_columns_(job.pass_columns),
        to_up_rows_(job.problem.columns() - job.pass_columns),
        rank_bytes_(job.steps_each * job.stage.weight_width) {
    const int row_bytes = job.problem.weight.k / 8 * instance.bits() / job.tiles.cluster;
    const int lines = greater(lesser(kBytes / rows_, row_bytes) / kLineBytes, 1);
    line_bits_ = static_cast<int32_t>(std::bit_width(static_cast<unsigned>(lines))) - 1;
  }

  THRUD_DEVICE void prefetch() const {
    const auto block = static_cast<int>(blockIdx.y);
    const int first_row = block * columns_each_ + lesser(block, longer_blocks_);
    const int row = ptx::thread_index() >> line_bits_;
    const int line = ptx::thread_index() - (row << line_bits_);
    const int n = lesser(first_row + row + (row < pass_columns_ ? 0 : to_up_rows_), last_row_);
    if (row < rows_)
      ptx::prefetch_line(values_.row(n) + (ptx::block_index() * rank_bytes_ + line * kLineBytes));
  }

 private:
  static constexpr int kLineBytes = 128;
  static constexpr int kBytes = 48 << 10;  // For each block, at most.

  Rows values_;
  int32_t columns_each_;
  int32_t longer_blocks_;
  int32_t last_row_;
  int32_t rows_;
  int32_t pass_columns_;
  int32_t to_up_rows_;
  int32_t rank_bytes_;
  int32_t line_bits_;  // The logarithm of the lines of each row.
};

}  // namespace thrud::cuda::projection

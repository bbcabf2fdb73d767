// ALiBi, which lowers a logit by its head's slope times the distance between query and key.
#pragma once

#include "cuda/attention/common/backends.cuh"
#include "cuda/attention/common/team.cuh"
#include "cuda/attention/common/view.cuh"

namespace thrud::cuda {

// Lives in shared memory.
template <int kRows>
class Alibi {
 public:
  // The slopes may be read only after the wait for the previous kernel. A barrier must follow.
  THRUD_DEVICE void reset(const AttentionProblem& problem, const Piece& piece) {
    const int row = Warpgroup::thread();
    if (problem.rare.alibi_slopes == nullptr || row >= kRows) return;
    const RowPlace place = place_of(problem, piece, lesser(row, piece.rows - 1));
    rows_[row] = {problem.rare.alibi_slopes[place.head] * kLog2E,
                  piece.request.step_start() + place.token};
  }

  // `first_position` is that of the warp's 16 tokens, and i the score's place in the accumulator.
  [[nodiscard]] THRUD_DEVICE float biased(float score, int i, int first_position) const {
    const Row row = rows_[accumulator_column(i)];
    const auto ahead = static_cast<float>(first_position + accumulator_row(i) - row.position);
    return fmaf(-row.slope, fabsf(ahead), score);
  }

 private:
  struct alignas(8) Row {
    float slope;  // In log2 units.
    int position;
  };

  Row rows_[kRows];
};

struct NoAlibi {};

}  // namespace thrud::cuda

// The layout of CUDA attention's workspace:
//
//   | a merge job for each worker | partial outputs, [rows, channels] floats | their denominators |
#pragma once

#include "plan/tile.h"

namespace thrud {

inline constexpr int kDenominatorBytes = 2 * sizeof(float);

// Offsets are in bytes.
struct WorkspaceLayout {
  int64_t rows;
  int64_t outputs_at;
  int64_t denominators_at;
  int64_t bytes;
};

inline WorkspaceLayout workspace_layout(const Schedule& schedule, const AttentionShape& shape) {
  constexpr int64_t kAlignment = 256;
  const int64_t rows = partial_rows(schedule, shape);
  const int64_t jobs = schedule.workers * int64_t{sizeof(MergeJob)};
  const int64_t outputs = ceil_div(jobs, kAlignment) * kAlignment;
  const int64_t denominators =
      outputs + rows * instance_for(shape).output_dim() * int64_t{sizeof(float)};
  return {rows, outputs, denominators, denominators + rows * kDenominatorBytes};
}

}  // namespace thrud

// The layout of CUDA attention's workspace:
//
//   | a merge job for each worker | partial rows, [rows, channels] in fp16 | a header for each |
#pragma once

#include "plan/tile.h"

namespace thrud {

inline constexpr int kPartialHeaderBytes = 4 * sizeof(float);

// Offsets are in bytes.
struct WorkspaceLayout {
  int64_t rows;
  int64_t outputs_at;
  int64_t headers_at;
  int64_t bytes;
};

inline WorkspaceLayout workspace_layout(const Schedule& schedule, const AttentionShape& shape) {
  constexpr int64_t kAlignment = 256;
  const int64_t rows = partial_rows(schedule, shape);
  const int64_t jobs = schedule.workers * int64_t{sizeof(MergeJob)};
  const int64_t outputs = ceil_div(jobs, kAlignment) * kAlignment;
  const int64_t headers = outputs + rows * instance_for(shape).output_dim() * 2;
  return {rows, outputs, headers, headers + rows * kPartialHeaderBytes};
}

}  // namespace thrud

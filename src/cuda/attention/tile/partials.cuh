// The results of items that were cut into several pieces.
#pragma once

#include "cuda/attention/common/anchor.cuh"
#include "plan/tile.h"

namespace thrud::cuda {

// A partial row is in fp16, with its largest channel near 2^kPeakPower whatever the values' size.
inline constexpr int kPeakPower = 9;

struct alignas(16) PartialHeader {
  Denominator denominator;  // Without the offset.
  float unit;               // The row times this is the piece's own output.
  float offset;             // Of every score of the row: see common/queries.cuh.
};

// The workspace.
struct Partials {
  MergeJob* merge_jobs;
  uint4* packets;  // [rows, channels / 8].
  PartialHeader* headers;
};

}  // namespace thrud::cuda

// The results of items that were cut into several pieces.
#pragma once

#include "cuda/attention/common/anchor.cuh"
#include "cuda/attention/common/packets.cuh"
#include "plan/tile.h"

namespace thrud::cuda {

// A partial row is in fp16, with its largest channel near 2^kPeakPower whatever the values' size.
inline constexpr int kPeakPower = 9;

// The power of two by which a row's largest sum may pass that.
THRUD_DEVICE int partial_excess(float peak) {
  return clamped((bits_as<int>(peak) >> 23) - 127, -100, 127) - kPeakPower;
}

// For sums that were divided by 2^excess, of values stored in `value_unit`s.
THRUD_DEVICE float partial_unit(int excess, float terms, float value_unit) {
  return terms == 0 ? 0 : quick_quotient(power_of_two(excess), terms) * value_unit;
}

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

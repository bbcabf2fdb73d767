// The results of items that were cut into several pieces, and their merge.
#pragma once

#include "cuda/attention/common/output.cuh"
#include "cuda/attention/common/team.cuh"

namespace thrud::cuda {

// The workspace.
struct Partials {
  MergeJob* merge_jobs;
  float4* outputs;  // [rows, channels / 4], each divided by its own denominator.
  Denominator* denominators;
  int32_t* counters;  // Null if a second launch merges.
};

// A weighted mean of kQuads groups of four channels of one row, not yet divided.
template <int kQuads>
struct Blend {
  Denominator total = Denominator::empty();
  float4 sums[kQuads] = {};

  THRUD_DEVICE void raise_top(float top) {
    const float factor = ptx::exp2_fast(total.top - top);
    total = {top, total.sum * factor};
#pragma unroll
    for (float4& sum : sums) sum = scaled(sum, factor);
  }

  template <int kCount>
  THRUD_DEVICE void add(const Denominator (&parts)[kCount],
                        const float4 (&outputs)[kCount][kQuads]) {
    float top = total.top;
#pragma unroll
    for (const Denominator& part : parts) top = fmaxf(top, part.top);
    raise_top(top);
#pragma unroll
    for (int piece = 0; piece < kCount; ++piece) {
      const float weight = parts[piece].against(top);
      total.sum += weight;
#pragma unroll
      for (int i = 0; i < kQuads; ++i) sums[i] = plus_scaled(sums[i], outputs[piece][i], weight);
    }
  }

  // Joins the blends of lanes that are `nearest` or a multiple of it apart.
  THRUD_DEVICE void join_lanes(int nearest) {
    static_assert(kQuads == 1);
    float top = total.top;
#pragma unroll
    for (int distance = 2; distance < ptx::kWarpSize; distance *= 2) {
      top = fmaxf(top, __shfl_xor_sync(ptx::kAllLanes, top, distance >= nearest ? distance : 0));
    }
    raise_top(top);
#pragma unroll
    for (int distance = 2; distance < ptx::kWarpSize; distance *= 2) {
      const float counts = distance >= nearest ? 1 : 0;
      const int partner = distance >= nearest ? distance : 0;
      const auto join = [&](float& x) {
        x = fmaf(counts, __shfl_xor_sync(ptx::kAllLanes, x, partner), x);
      };
      join(total.sum);
      join(sums[0].x);
      join(sums[0].y);
      join(sums[0].z);
      join(sums[0].w);
    }
  }
};

// This is all latency, so every load should be in flight at once. A lane takes kQuads groups of
// four channels from kBatch pieces at a time, and 2^log_ways lanes share the pieces of the same
// channels.
template <int kDim, bool kGeneral, int kQuads, int kBatch>
THRUD_DEVICE void merge_as(const AttentionProblem& problem, const MergeJob& job,
                           const Partials& partials, int log_ways, const Team& team) {
  constexpr int kTasksInUnit = kMergeUnitChannels / 4 / kQuads;
  constexpr uint32_t kTasksInRow = kDim / 4 / kQuads;
  const Piece& item = job.item;
  const int lanes = ptx::kWarpSize >> log_ways;  // Neighbours, on neighbouring channels.
  const int way = ptx::lane_index() >> (5 - log_ways);
  const int end = job.units.end * kTasksInUnit;

#pragma unroll 1
  for (int first = job.units.begin * kTasksInUnit + team.thread() / ptx::kWarpSize * lanes;
       first < end; first += team.threads() >> log_ways) {
    // Spare lanes repeat others' loads: a load under a condition would wait for the one before it.
    const int own = first + (ptx::lane_index() & (lanes - 1));
    const auto task = static_cast<uint32_t>(lesser(own, end - 1));
    const auto row = static_cast<int>(task / kTasksInRow);
    const auto quad = static_cast<int>(task % kTasksInRow);
    const auto* denominators = reinterpret_cast<const float2*>(partials.denominators) + row;
    const float4* rows = partials.outputs + row * (kDim / 4) + quad;
    Blend<kQuads> blend;
    int done = 0;
#pragma unroll 1
    do {
      Denominator parts[kBatch];
      float4 outputs[kBatch][kQuads];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const int piece = lesser(done + (j << log_ways) + way, item.count - 1);
        const auto at =
            static_cast<uint32_t>(j == 0 ? item.partial_row(piece) : item.later_row(piece));
        const float2 part = __ldcg(denominators + at);
#pragma unroll
        for (int i = 0; i < kQuads; ++i)
          outputs[j][i] = __ldcg(rows + uint64_t{at} * (kDim / 4) + i * kTasksInRow);
        parts[j] = {part.x, part.y};
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (done + (j << log_ways) + way >= item.count) parts[j].sum = 0;
      }
      blend.add(parts, outputs);
      done += kBatch << log_ways;
    } while (done < item.count);
    if constexpr (kQuads == 1) blend.join_lanes(lanes);
    if (way != 0 || own >= end) continue;
    const auto target = OutputRow::of(problem, item, row);
    const float kept = target.finish(problem, blend.total, quad == 0);
    const float factor = kept == 0 ? 0 : __fdividef(kept, blend.total.sum);
#pragma unroll
    for (float4& sum : blend.sums) sum = scaled(sum, factor);
    store_quads_before<kGeneral, kQuads, kDim / kQuads>(problem.out.dim, target.address(problem),
                                                        problem.out.dtype, 4 * quad, blend.sums);
  }
}

// The order of additions follows from the number of pieces alone.
template <int kDim, bool kGeneral>
THRUD_DEVICE void run_merge(const AttentionProblem& problem, const MergeJob& job,
                            const Partials& partials, const Team& team) {
  constexpr int kBatch = 9;  // A long request is often in a few more pieces than a power of two.
  if (job.item.count > 4) {
    const int log_ways = lesser(32 - __clz((job.item.count - 1) / kBatch), 4);
    merge_as<kDim, kGeneral, 1, kBatch>(problem, job, partials, log_ways, team);
  } else if (job.item.count > 2) {
    merge_as<kDim, kGeneral, 2, 4>(problem, job, partials, 0, team);
  } else {
    merge_as<kDim, kGeneral, 4, 2>(problem, job, partials, 0, team);
  }
}

// With counters, the team that finishes an item's last piece merges it. Its partials are written.
template <int kDim>
THRUD_DEVICE void merge_if_last(const AttentionProblem& problem, const Piece& piece,
                                const Partials& partials, const Team& team) {
  __threadfence();
  team.sync();
  bool last = false;
  if (team.thread() == 0) {
    // atomicInc wraps to 0 at the last arrival, which leaves the counter ready for the next call.
    auto* counter = reinterpret_cast<unsigned*>(partials.counters + piece.first_worker);
    const auto others = static_cast<unsigned>(piece.count - 1);
    last = atomicInc(counter, others) == others;
    __threadfence();
  }
  if (team.any(last))
    merge_as<kDim, false, 2, 4>(problem, merge_job(piece, kDim, 0, 1), partials, 0, team);
}

}  // namespace thrud::cuda

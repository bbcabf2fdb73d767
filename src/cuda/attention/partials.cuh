// The results of items that were cut into several pieces, and their merge.
#pragma once

#include "core/tile.h"
#include "cuda/attention/output.cuh"

namespace thrud::cuda {

// The workspace.
struct Partials {
  Piece* first_pieces;  // Each worker's, or one with index 0 if it has none.
  float4* outputs;      // [rows, head_dim / 4], each divided by its own denominator.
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
      for (int i = 0; i < kQuads; ++i) {
        const float4& x = outputs[piece][i];
        sums[i] = {fmaf(weight, x.x, sums[i].x), fmaf(weight, x.y, sums[i].y),
                   fmaf(weight, x.z, sums[i].z), fmaf(weight, x.w, sums[i].w)};
      }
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

// The block merges one of `shares` equal parts of an item's output.
//
// This is all latency, so every load should be in flight at once. A lane takes kQuads groups of
// four channels from kBatch pieces at a time, and 2^log_ways lanes share the pieces of the same
// channels.
template <int kQuads, int kBatch>
THRUD_DEVICE void merge_share_as(const AttentionProblem& problem, const Piece& item,
                                 const Partials& partials, int share, int shares, int log_ways) {
  const int lanes = ptx::kWarpSize >> log_ways;  // Neighbours, on neighbouring channels.
  const int way = ptx::lane_index() >> (5 - log_ways);
  const int row_quads = problem.q.dim / 4;
  const int log_row_jobs = __ffs(row_quads / kQuads) - 1;
  const int jobs = item.rows << log_row_jobs;
  const auto each = static_cast<int>(ceil_div<uint32_t>(jobs / 2, shares) * 2);  // Whole sectors.
  const int end = lesser((share + 1) * each, jobs);

#pragma unroll 1
  for (int first = share * each + ptx::warp_index() * lanes; first < end;
       first += static_cast<int>(blockDim.x) >> log_ways) {
    // Spare lanes repeat others' loads: a load under a condition would wait for the one before it.
    const int own = first + (ptx::lane_index() & (lanes - 1));
    const int job = lesser(own, end - 1);
    const int row = job >> log_row_jobs;
    const int quad = (job - (row << log_row_jobs)) * kQuads;
    const auto target = OutputRow::of(problem, item, row);
    Blend<kQuads> blend;
#pragma unroll 1
    for (int done = 0; done < item.count; done += kBatch << log_ways) {
      Denominator parts[kBatch];
      float4 outputs[kBatch][kQuads];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const int piece = done + (j << log_ways) + way;
        const auto at =
            static_cast<uint32_t>(item.partial_row(lesser(piece, item.count - 1)) + row);
        const float2 part = __ldcg(reinterpret_cast<const float2*>(partials.denominators) + at);
        const float4* from =
            partials.outputs + quad + uint64_t{at} * static_cast<uint32_t>(row_quads);
#pragma unroll
        for (int i = 0; i < kQuads; ++i) outputs[j][i] = __ldcg(from + i);
        parts[j] = {part.x, part.y};
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (done + (j << log_ways) + way >= item.count) parts[j].sum = 0;
      }
      blend.add(parts, outputs);
    }
    if constexpr (kQuads == 1) blend.join_lanes(lanes);
    if (way != 0 || own >= end) continue;
    const float kept = target.finish(problem, blend.total, quad == 0);
    const float factor = kept == 0 ? 0 : __fdividef(kept, blend.total.sum);
#pragma unroll
    for (float4& sum : blend.sums) sum = scaled(sum, factor);
    store_quads<kQuads, 4>(target.address(problem), problem.out.dtype, 4 * quad, blend.sums);
  }
}

// The order of additions follows from the number of pieces alone.
THRUD_DEVICE void merge_share(const AttentionProblem& problem, const Piece& item,
                              const Partials& partials, int share, int shares) {
  if (item.count <= 4) {
    merge_share_as<4, 2>(problem, item, partials, share, shares, 0);
  } else {
    const int log_ways = lesser(32 - __clz((item.count - 1) / 8), 4);
    merge_share_as<1, 8>(problem, item, partials, share, shares, log_ways);
  }
}

// With counters, the block that finishes an item's last piece merges it. Its partials are written.
THRUD_DEVICE void merge_if_last(const AttentionProblem& problem, const Piece& piece,
                                const Partials& partials) {
  __threadfence();
  __syncthreads();
  bool last = false;
  if (ptx::thread_index() == 0) {
    // atomicInc wraps to 0 at the last arrival, which leaves the counter ready for the next call.
    auto* counter = reinterpret_cast<unsigned*>(partials.counters + piece.first_worker);
    const auto others = static_cast<unsigned>(piece.count - 1);
    last = atomicInc(counter, others) == others;
    __threadfence();
  }
  if (__syncthreads_or(last) != 0) merge_share_as<2, 4>(problem, piece, partials, 0, 1, 0);
}

}  // namespace thrud::cuda

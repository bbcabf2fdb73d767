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

// A weighted mean of four channels, not yet divided.
struct Blend {
  Denominator total = Denominator::empty();
  float4 sum{};

  THRUD_DEVICE void raise_top(float top) {
    const float factor = ptx::exp2_fast(total.top - top);
    total = {top, total.sum * factor};
    sum = scaled(sum, factor);
  }

  template <int kCount>
  THRUD_DEVICE void add(const Denominator (&parts)[kCount], const float4 (&outputs)[kCount]) {
    float top = total.top;
#pragma unroll
    for (const Denominator& part : parts) top = fmaxf(top, part.top);
    raise_top(top);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float weight = parts[i].against(top);
      total.sum = __fadd_rn(total.sum, weight);
      sum = {fmaf(weight, outputs[i].x, sum.x), fmaf(weight, outputs[i].y, sum.y),
             fmaf(weight, outputs[i].z, sum.z), fmaf(weight, outputs[i].w, sum.w)};
    }
  }

  // Joins the blends of lanes that are `nearest` or a multiple of it apart.
  THRUD_DEVICE void join_lanes(int nearest) {
    float top = total.top;
    for (int distance = nearest; distance < ptx::kWarpSize; distance *= 2) {
      top = fmaxf(top, __shfl_xor_sync(ptx::kAllLanes, top, distance));
    }
    raise_top(top);
    for (int distance = nearest; distance < ptx::kWarpSize; distance *= 2) {
      const auto join = [&](float& x) {
        x = __fadd_rn(x, __shfl_xor_sync(ptx::kAllLanes, x, distance));
      };
      join(total.sum);
      join(sum.x);
      join(sum.y);
      join(sum.z);
      join(sum.w);
    }
  }
};

// The block merges one of `shares` equal parts of an item's output.
//
// This is all latency, so every load should be in flight at once: a thread takes kQuads groups of
// four channels from kBatch pieces at a time, and an item of many pieces has several lanes to a
// group. The order of additions follows from the number of pieces alone.
template <int kQuads>
THRUD_DEVICE void merge_share(const AttentionProblem& problem, const Piece& item,
                              const Partials& partials, int share, int shares) {
  constexpr int kBatch = 4;
  int log_ways = 0;
  while (log_ways < 4 && kBatch << log_ways < item.count) ++log_ways;
  const int lanes = ptx::kWarpSize >> log_ways;  // Neighbours, on neighbouring groups.
  const int way = ptx::lane_index() >> (5 - log_ways);

  const int log_row_quads = __ffs(problem.q.dim / 4) - 1;
  const int all = item.rows << log_row_quads;
  const int each = ceil_div(all / 2, shares) * 2;  // Whole 32-byte sectors.
  const int end = lesser((share + 1) * each, all);
  const int step = static_cast<int>(blockDim.x) >> log_ways;

#pragma unroll 1
  for (int first = share * each + ptx::warp_index() * lanes; first < end; first += kQuads * step) {
    const auto quad_at = [&](int i) {
      return first + i * step + (ptx::lane_index() & (lanes - 1));
    };
    Blend blends[kQuads];
#pragma unroll 1
    for (int done = 0; done < item.count; done += kBatch << log_ways) {
      Denominator parts[kQuads][kBatch];
      float4 outputs[kQuads][kBatch] = {};
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const int piece = done + (j << log_ways) + way;
        const int64_t row = item.partial_row(piece);
#pragma unroll
        for (int i = 0; i < kQuads; ++i) {
          parts[i][j] = Denominator::empty();
          if (piece >= item.count || quad_at(i) >= end) continue;
          const float2 part = __ldcg(reinterpret_cast<const float2*>(partials.denominators) + row +
                                     (quad_at(i) >> log_row_quads));
          parts[i][j] = {part.x, part.y};
          outputs[i][j] = __ldcg(partials.outputs + (row << log_row_quads) + quad_at(i));
        }
      }
#pragma unroll
      for (int i = 0; i < kQuads; ++i) blends[i].add(parts[i], outputs[i]);
    }
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      if (first + i * step >= end) break;
      Blend& blend = blends[i];
      blend.join_lanes(lanes);
      if (way != 0 || quad_at(i) >= end) continue;
      const int channel = quad_at(i) * 4 & (problem.q.dim - 1);
      const auto row = OutputRow::of(problem, item, quad_at(i) >> log_row_quads);
      const float kept = row.finish(problem, blend.total, channel == 0);
      const float factor = kept == 0 ? 0 : __fdividef(kept, blend.total.sum);
      store_quads<1, 0>(row.address(problem), problem.out.dtype, channel,
                        {scaled(blend.sum, factor)});
    }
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
  if (__syncthreads_or(last) != 0) merge_share<1>(problem, piece, partials, 0, 1);
}

}  // namespace thrud::cuda

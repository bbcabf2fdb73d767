// The merge of an item's partial results.
#pragma once

#include "cuda/attention/common/output.cuh"
#include "cuda/attention/common/partials.cuh"

namespace thrud::cuda {

// A weighted mean of kPackets packets of one row, not yet divided. Lanes that are `nearest` or a
// multiple of it apart have different pieces of the same channels.
template <int kPackets>
struct Blend {
  int nearest;
  Denominator total = Denominator::empty();
  Packet sums[kPackets] = {};

  template <int kCount>
  THRUD_DEVICE void add(const PartialHeader (&headers)[kCount],
                        const uint4 (&packets)[kCount][kPackets], bool first) {
    float top = total.top;
#pragma unroll
    for (const PartialHeader& header : headers) top = fmaxf(top, header.denominator.top);
#pragma unroll 1
    for (int distance = nearest; distance < ptx::kWarpSize; distance *= 2) {
      top = fmaxf(top, __shfl_xor_sync(ptx::kAllLanes, top, distance));
    }
    if (!first) {
      const float factor = ptx::exp2_fast(total.top - top);
      total.sum *= factor;
#pragma unroll
      for (Packet& sum : sums) sum *= factor;
    }
    total.top = top;
#pragma unroll
    for (int piece = 0; piece < kCount; ++piece) {
      const float weight = headers[piece].denominator.against(top);
      const float factor = weight * headers[piece].unit;
      total.sum += weight;
#pragma unroll
      for (int i = 0; i < kPackets; ++i) {
        const Packet own = Packet::widened(packets[piece][i], Dtype::kFp16);
#pragma unroll
        for (int c = 0; c < kPacketChannels; ++c)
          sums[i].x[c] = fmaf(factor, own.x[c], sums[i].x[c]);
      }
    }
  }

  THRUD_DEVICE void join_lanes() {
#pragma unroll 1
    for (int distance = nearest; distance < ptx::kWarpSize; distance *= 2) {
      total.sum += __shfl_xor_sync(ptx::kAllLanes, total.sum, distance);
#pragma unroll
      for (Packet& sum : sums) {
#pragma unroll
        for (float& x : sum.x) x += __shfl_xor_sync(ptx::kAllLanes, x, distance);
      }
    }
  }
};

// A lane's packets of one row, from piece `first` and every 2^log_step-th after it. Pieces past the
// last repeat its loads with no weight: a load under a condition would wait for the one before it.
template <int kDim, int kPackets, int kCount>
struct PieceBatch {
  PartialHeader headers[kCount];
  uint4 packets[kCount][kPackets];

  THRUD_DEVICE PieceBatch(const Partials& partials, const Piece& item, int row, int packet,
                          int first, int log_step) {
    constexpr int kRowPackets = kDim / kPacketChannels;
    uint32_t rows[kCount];
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const int piece = lesser(first + (j << log_step), item.count - 1);
      rows[j] = ptx::here((j == 0 ? item.partial_row(piece) : item.later_row(piece)) + row);
    }
    ptx::wait_for_predecessor();  // As late as it can be.
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const auto* header = reinterpret_cast<const float4*>(partials.headers + rows[j]);
      const uint4* from = partials.packets + uint64_t{rows[j]} * kRowPackets + packet;
      headers[j] = bits_as<PartialHeader>(__ldcg(header));
#pragma unroll
      for (int i = 0; i < kPackets; ++i)
        packets[j][i] = __ldcg(from + i * (kRowPackets / kPackets));
    }
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      if (first + (j << log_step) >= item.count) headers[j].denominator.sum = 0;
    }
  }
};

// This is all latency, so every load should be in flight at once. A lane takes kPackets packets
// from kBatch pieces at a time, and 2^log_ways lanes share the pieces of the same channels.
template <int kDim, int kPackets, int kBatch>
THRUD_DEVICE void merge_as(const AttentionProblem& problem, const MergeJob& job,
                           const Partials& partials, int log_ways) {
  constexpr int kRowPackets = kDim / kPacketChannels;
  constexpr int kTasksInUnit = kMergeUnitChannels / kPacketChannels / kPackets;
  constexpr uint32_t kTasksInRow = kRowPackets / kPackets;
  const Piece& item = job.item;
  const int lanes = ptx::kWarpSize >> log_ways;  // Neighbours, on neighbouring channels.
  const int way = ptx::lane_index() >> (5 - log_ways);
  const int end = job.units.end * kTasksInUnit;

#pragma unroll 1
  for (int first = job.units.begin * kTasksInUnit + ptx::warp_index() * lanes; first < end;
       first += static_cast<int>(blockDim.x) >> log_ways) {
    mark<Path::kUsual>();
    // Spare lanes repeat the last task.
    const int own = first + (ptx::lane_index() & (lanes - 1));
    const auto task = static_cast<uint32_t>(lesser(own, end - 1));
    const auto row = static_cast<int>(task / kTasksInRow);
    const auto packet = static_cast<int>(task % kTasksInRow);
    const auto target = OutputRow::of(problem, item, row);
    uint8_t* const to = ptx::here(target.address(problem));
    Blend<kPackets> blend{lanes};
    float offset = 0;
    int done = 0;
#pragma unroll 1
    do {
      mark<Path::kUsual>();
      const PieceBatch<kDim, kPackets, kBatch> batch(partials, item, row, packet, done + way,
                                                     log_ways);
      offset = batch.headers[0].offset;
      blend.add(batch.headers, batch.packets, done == 0);
      done += kBatch << log_ways;
    } while (done < item.count);
    if constexpr (kPackets == 1) blend.join_lanes();
    if (way != 0 || own >= end) continue;
    const float kept = target.finish(problem, blend.total.raised_by(offset), packet == 0);
    const float factor = kept == 0 ? 0 : __fdividef(kept, blend.total.sum);
#pragma unroll
    for (int i = 0; i < kPackets; ++i) {
      const int channel = (packet + i * static_cast<int>(kTasksInRow)) * kPacketChannels;
      blend.sums[i] *= factor;
      if (channel < problem.out.dim) store_packet(to, problem.out.dtype, channel, blend.sums[i]);
    }
  }
}

inline constexpr int kMostLogWays = 4;

// Lanes that share a packet read scattered lines, which pays only if they would otherwise be idle.
THRUD_DEVICE int log_of_spare_ways(const MergeJob& job) {
  const int packets = job.units.size() * (kMergeUnitChannels / kPacketChannels);
  return clamped(__clz(packets - 1) - __clz(static_cast<int>(blockDim.x) - 1), 0, kMostLogWays);
}

// A whole block calls this, and it waits for the tile kernel. The order of additions follows from
// the number of pieces and `most_log_ways` alone.
template <int kDim>
THRUD_DEVICE void run_merge(const AttentionProblem& problem, const MergeJob& job,
                            const Partials& partials, int most_log_ways) {
  constexpr int kBatch = 5;  // A long request is often in a few more pieces than a power of two.
  if (job.item.count > 2) {
    const int log_ways = lesser(32 - __clz((job.item.count - 1) / kBatch), most_log_ways);
    merge_as<kDim, 1, kBatch>(problem, job, partials, log_ways);
  } else {
    merge_as<kDim, 2, 2>(problem, job, partials, 0);
  }
  ptx::wait_for_predecessor();
}

}  // namespace thrud::cuda

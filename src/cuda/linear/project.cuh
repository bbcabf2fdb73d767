// One block's share of out = x weight^T. core/linear_tiles.h describes the tiles.
#pragma once

#include "cuda/linear/async_feed.cuh"
#include "cuda/linear/sums.cuh"
#include "cuda/linear/tensor_feed.cuh"
#include "cuda/ptx/cluster.cuh"

namespace thrud::cuda::projection {

// The end of a pass. Nothing overlaps the last one, so its every instruction adds to the call.
template <class Sums>
class PassEnd {
 public:
  THRUD_DEVICE PassEnd(const Job& job, const Ring& ring, const Sums& sums)
      : job_(job), column_(job, ring), place_(sums.place_of_sums()) {}

  THRUD_DEVICE void write_in_turns(const Sums& sums, float4* spare, RowRun x_rows,
                                   int threads) const {
#pragma unroll 1
    for (int row = 0; row < x_rows.count; row += job_.tiles.sum_rows) {
      ptx::sync_threads(1, threads);
      sums.store(spare, place_, row);
      ptx::sync_threads(1, threads);
      column_.write(spare, x_rows.first + row, lesser(x_rows.count - row, job_.tiles.sum_rows));
      if constexpr (Sums::kInstance.x_rows <= kNarrowXRows) break;
    }
  }

  // Block r of the cluster is sent everyone's sums for its own sum_rows rows of x.
  THRUD_DEVICE void write_as_cluster(const Sums& sums, float4* spare, RowRun x_rows,
                                     int rank) const {
    const int each = job_.tiles.sum_rows;
    float4* const own_parts = spare + rank * job_.tiles.split * job_.part_pitch;
    ptx::sync_cluster<false>();
#pragma unroll 1
    for (int owner = 0; owner * each < x_rows.count; ++owner) {
      sums.store(ptx::in_block(own_parts, owner), place_, owner * each);
    }
    ptx::sync_cluster<true>();
    column_.write(spare, x_rows.first + rank * each, lesser(x_rows.count - rank * each, each));
  }

 private:
  const Job& job_;
  OutputColumn<typename Sums::Codec> column_;
  int place_;
};

// Stops at the pass's last step, which it does not yet give back.
template <class Sums>
THRUD_DEVICE void add_pass(const Job& job, Ring& ring, Sums& sums) {
  sums.begin_pass(ring);
  for (;; ring.empty_and_advance()) {
    ring.wait_until_filled();
    const int depth = job.tiles.depth;
    sums.add(ring.stage(), lesser(depth, job.problem.weight.k - ring.step() * depth));
    if (ring.ends_pass()) return;
  }
}

template <class Sums>
THRUD_DEVICE void multiply(const Job& job, Ring& ring, RowRun x_rows, int threads, int rank) {
  constexpr LinearInstance kInstance = Sums::kInstance;
  // A narrow kernel has the registers to prepare the end while it waits for the first stage.
  constexpr bool kPreparesEarly = kInstance.x_rows <= kNarrowXRows;
  Sums sums(job);
  for (; !ring.done(); ring.empty_and_advance()) {
    if constexpr (!kPreparesEarly) add_pass(job, ring, sums);
    const PassEnd<Sums> end(job, ring, sums);
    if constexpr (kPreparesEarly) add_pass(job, ring, sums);
    if constexpr (ptx::kHasWgmma && !kInstance.plain()) {
      if (job.tiles.cluster > 1) return end.write_as_cluster(sums, ring.spare(), x_rows, rank);
    }
    end.write_in_turns(sums, ring.spare(), x_rows, threads);
    if (ring.last_pass()) return;
    if constexpr (ptx::kHasBulkCopy && !kInstance.plain()) {
      ptx::publish_to_async_proxy();  // TMA overwrites the sums next.
    }
  }
}

// `thread` counts from the first that does not multiply. Only the weight may be read early.
template <LinearInstance kInstance>
THRUD_DEVICE void feed(const Job& job, const TensorMaps* maps, Ring& ring, RowRun x_rows,
                       int thread) {
  const bool by_tma =
      ptx::kHasBulkCopy && !kInstance.plain() && (kInstance.wgmma || job.tiles.tensor_copies);
  const bool weight = ptx::uniform(thread) < (by_tma ? ptx::kWarpSize : kCopyingThreads);
  if (!weight || !job.problem.weight.constant) ptx::wait_for_predecessor();
  if (!by_tma) {
    weight ? copy_weight<kInstance>(job, ring, thread)
           : copy_x<kInstance>(job, ring, thread - kCopyingThreads, x_rows);
  } else if constexpr (ptx::kHasBulkCopy) {
    weight ? request_weight<kInstance>(job, *maps, ring)
           : request_x<kInstance>(job, *maps, ring, x_rows.first);
  }
  // The next kernel starts once all is asked for, so that its first copies keep memory busy while
  // this one ends.
  if (!weight && !job.tiles.more_follows) ptx::let_successor_start();
  ptx::wait_for_all_copies();
}

// A 16-bit weight has no `maps`.
template <class Sums>
THRUD_DEVICE void project(const Job& job, const TensorMaps* maps, const Place& place,
                          RingBarriers& barriers) {
  constexpr LinearInstance kInstance = Sums::kInstance;
  extern __shared__ __align__(kPanelAlignment) uint8_t memory[];
  Ring ring(job, place, memory, barriers);
  const RowRun x_rows{place.first_x_row,
                      lesser(job.tiles.x_rows, job.problem.rows - place.first_x_row), 0};
  const int summing =
      ptx::kWarpSize * (kInstance.plain() ? kPlainSummingWarps : job.tiles.summing_warps);
  if (ptx::uniform(ptx::thread_index()) < summing) {
    ptx::wait_for_predecessor();
    multiply<Sums>(job, ring, x_rows, summing, place.rank);
  } else {
    feed<kInstance>(job, maps, ring, x_rows, ptx::thread_index() - summing);
  }
}

}  // namespace thrud::cuda::projection

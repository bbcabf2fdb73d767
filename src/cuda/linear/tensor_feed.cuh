// Filling the ring with TMA. Warps that decode a weight leave few issue slots for cp.async, which
// takes an instruction and an address for every 512 bytes.
#pragma once

#include "cuda/linear/block_scales.cuh"
#include "cuda/linear/output.cuh"
#include "cuda/linear/tensor_maps.h"
#include "cuda/ptx/tensor_copy.cuh"

namespace thrud::cuda::projection {

// By the last warp, which has no barrier to set up unless the block is small.
THRUD_DEVICE void prefetch_maps(const Job& job, const TensorMaps& maps) {
  if (threadIdx.x != blockDim.x - 1) return;
  ptx::prefetch_map(maps.weight);
  ptx::prefetch_map(maps.x);
  if (job.problem.weight.format == WeightFormat::kNvfp4) ptx::prefetch_map(maps.scales);
}

// Returns the bytes that it asked for. Past the weight's edges, a box is filled with zeros.
template <LinearInstance kInstance>
THRUD_DEVICE int request_boxes(const Job& job, const TensorMaps& maps, Ring& ring,
                               uint64_t policy) {
  const StageLayout& layout = job.stage;
  const ptx::SharedAddress stage = ptx::shared_address(ring.stage());
  const int first_byte = ring.step() * layout.weight_width;
  const int width =
      lesser(layout.weight_width, job.problem.weight.k / 8 * kInstance.bits() - first_byte);
  const int box_rows = job.box_rows();
  const int second_box = job.problem.gated ? job.problem.weight.n / 2 : box_rows;
  int bytes = 0;
#pragma unroll 1
  for (int to = 0, row = ring.first_column(); to < job.tiles.rows;
       to += box_rows, row += second_box) {
    ptx::SharedAddress panel = stage + to * kBankBytes;
#pragma unroll 1
    for (int byte = 0; byte < width; byte += kBankBytes, panel += layout.panel_bytes) {
      ptx::copy_box(panel, maps.weight, first_byte + byte, row, ring.filled(), policy);
      bytes += box_rows * kBankBytes;
    }
    if (is_nvfp4(kInstance.format) && job.problem.weight.format == WeightFormat::kNvfp4) {
      // A line of scales serves several steps, so it should stay in L2.
      ptx::copy_box(stage + layout.scales_at + to * layout.scale_width, maps.scales,
                    ring.step() * layout.scale_width, row, ring.filled(),
                    ptx::eviction_policy(false));
      bytes += box_rows * layout.scale_width;
    }
  }
  return bytes;
}

THRUD_DEVICE int request_swizzled_scales(const Job& job, Ring& ring) {
  const Weight& weight = job.problem.weight;
  const StageLayout& layout = job.stage;
  const int first_byte = ring.step() * layout.scale_width;
  const int width = lesser(layout.scale_width, band_bytes(weight) - first_byte);
  int bytes = 0;
  ring.for_weight_rows([&](RowRun rows) {
    const RowRun bands = bands_of(job, rows);
#pragma unroll 1
    for (int i = 0; i < bands.count; ++i, bytes += width) {
      ptx::copy_bytes(ptx::shared_address(ring.stage()) + layout.scales_at +
                          (bands.to + i) * layout.scale_width,
                      weight.block_scales.row(bands.first + i) + first_byte, width, ring.filled());
    }
  });
  return bytes;
}

template <LinearInstance kInstance>
THRUD_DEVICE void request_weight(const Job& job, const TensorMaps& maps, Ring& ring) {
  const uint64_t policy = ptx::eviction_policy(true);
  for (; !ring.done(); ring.advance()) {
    ring.wait_until_empty();
    if constexpr (kInstance.format == WeightFormat::kFp8Blocks) {
      ring.for_weight_rows([&](RowRun rows) {
        copy_fp8_scales(job, ptx::shared_address(ring.stage()), rows, ring.step());
      });
      ring.filled().arrive_after_copies();
    }
    __syncwarp();
    if (ptx::elect_one()) {
      int bytes = request_boxes<kInstance>(job, maps, ring, policy);
      if (is_nvfp4(kInstance.format) && job.problem.weight.format == WeightFormat::kNvfp4Swizzled) {
        bytes += request_swizzled_scales(job, ring);
      }
      ptx::arrive_expecting(ring.filled(), bytes);
    }
  }
}

template <LinearInstance kInstance>
THRUD_DEVICE void request_x(const Job& job, const TensorMaps& maps, Ring& ring, int first_x_row) {
  const int slabs = job.tiles.depth / kSlab;
  for (; !ring.done(); ring.advance()) {
    ring.wait_until_empty();
    __syncwarp();
    if (ptx::elect_one()) {
      ptx::copy_box_of_panels(ptx::shared_address(ring.stage()) + job.stage.x_at, maps.x,
                              first_x_row, ring.step() * slabs, ring.filled());
      ptx::arrive_expecting(ring.filled(), kInstance.x_rows * job.stage.x_width);
    }
    if (ring.ends_pass()) prefetch_for_output(job, ring);
  }
}

}  // namespace thrud::cuda::projection

// Filling the ring with cp.async, which any GPU has and which takes any alignment.
#pragma once

#include "cuda/linear/block_scales.cuh"
#include "cuda/linear/output.cuh"

namespace thrud::cuda::projection {

// One kernel serves both layouts of NVFP4's scales.
template <LinearInstance kInstance>
THRUD_DEVICE void copy_weight(const Job& job, Ring& ring, int thread) {
  const Weight& weight = job.problem.weight;
  const StageLayout& layout = job.stage;
  const Operand<kInstance.plain() ? Order::kSwizzledRows : Order::kPanels, true> values{
      weight.values, weight.k / 8 * kInstance.bits(), 0, layout.weight_width, layout.panel_bytes};
  const bool swizzled = weight.format == WeightFormat::kNvfp4Swizzled;
  const Operand<Order::kRows, true> scales{weight.block_scales,
                                           swizzled ? band_bytes(weight) : weight.k / kNvfp4Block,
                                           layout.scales_at, layout.scale_width, 0};
  while (!ring.done()) {
    const ptx::SharedAddress stage = ptx::shared_address(ring.stage());
    ring.wait_until_empty();
    ring.for_weight_rows([&](RowRun rows) {
      values.copy(thread, stage, rows, ring.step());
      if constexpr (is_nvfp4(kInstance.format)) {
        scales.copy(thread, stage, swizzled ? bands_of(job, rows) : rows, ring.step());
      } else if constexpr (kInstance.format == WeightFormat::kFp8Blocks) {
        if (thread < ptx::kWarpSize) copy_fp8_scales(job, stage, rows, ring.step());
      }
    });
    ring.fill_and_advance(values.aligned() && (!is_nvfp4(kInstance.format) || scales.aligned()));
  }
}

template <LinearInstance kInstance>
THRUD_DEVICE void copy_x(const Job& job, Ring& ring, int thread, RowRun rows) {
  const Operand<kInstance.plain() ? Order::kSwizzledRows : Order::kPanels, false> x{
      job.problem.x, 2 * job.problem.weight.k, job.stage.x_at, job.stage.x_width,
      kInstance.x_rows * kBankBytes};
  while (!ring.done()) {
    ring.wait_until_empty();
    x.copy(thread, ptx::shared_address(ring.stage()), rows, ring.step());
    if (ring.ends_pass()) prefetch_for_output(job, ring);
    ring.fill_and_advance(x.aligned());
  }
}

}  // namespace thrud::cuda::projection

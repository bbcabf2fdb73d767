// Where a stage keeps the block scales. Plain NVFP4's lie row by row. In the other formats, a band
// of 128 rows shares its scales or has them mixed together, so a stage holds whole bands.
#pragma once

#include "cuda/linear/copy.cuh"
#include "cuda/linear/ring.cuh"

namespace thrud::cuda::projection {

inline constexpr int kBandRows = 128;
static_assert(kBandRows == kFp8Block && kBandRows == kSwizzledRows);

// The bands that hold a run of rows. The up projection's go after as many as the gate's can be.
THRUD_DEVICE RowRun bands_of(const Job& job, RowRun rows) {
  const int first = rows.first / kBandRows;
  const int last = (rows.first + rows.count - 1) / kBandRows;
  return {first, last - first + 1, rows.to == 0 ? 0 : job.stage.bands};
}

THRUD_DEVICE int band_bytes(const Weight& weight) {
  return ceil_div(weight.k, values_per_scale_word(WeightFormat::kNvfp4)) * kSwizzledTileBytes;
}

// Where the scales of a row of the tile begin. A spare row gets those of a real one.
THRUD_DEVICE int place_of_scales(const Job& job, const Ring& ring, int tile_row) {
  const StageLayout& layout = job.stage;
  const WeightFormat format = job.problem.weight.format;
  if (format == WeightFormat::kNvfp4) return layout.scales_at + tile_row * layout.scale_width;
  const RowRun rows = ring.weight_rows(job.problem.gated && tile_row >= job.pass_columns ? 1 : 0);
  const int row = rows.first + lesser(tile_row - rows.to, rows.count - 1);
  const RowRun bands = bands_of(job, rows);
  const int band = bands.to + row / kBandRows - bands.first;
  return layout.scales_at + band * layout.scale_width +
         (format == WeightFormat::kFp8Blocks ? 0 : place_in_swizzled_tile(row));
}

// fp8's are so few that a step's do not fill a piece.
THRUD_DEVICE void copy_fp8_scales(const Job& job, ptx::SharedAddress stage, RowRun rows, int step) {
  const Weight& weight = job.problem.weight;
  const int width = job.stage.scale_width;
  const int byte = ptx::lane_index() * kScaleWordBytes;
  const int at = step * width + byte;
  if (byte >= width || at / kScaleWordBytes * kFp8Block >= weight.k) return;
  const RowRun bands = bands_of(job, rows);
#pragma unroll 1
  for (int i = 0; i < bands.count; ++i) {
    copy_word_async(stage + job.stage.scales_at + (bands.to + i) * width + byte,
                    weight.block_scales.row(bands.first + i) + at);
  }
}

}  // namespace thrud::cuda::projection

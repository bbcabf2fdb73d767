// How the CUDA linear kernel cuts up a problem, and what it keeps in shared memory.
//
// A block takes an equal run of the weight's rows, `rows` at a time (a pass), and walks along K
// `depth` values at a time (a step). Each step is copied into one stage of a ring:
//
//   | weight: rows x depth | x: x_rows x depth | NVFP4's block scales |
//
// Two warps copy the weight and two copy x. Each of the other eight multiplies 32 of the rows by
// every split-th slab of 64 values. At the end of a pass they add up their sums, in a fixed order,
// in the stage that they have just used.
//
// For wgmma, x is kept as a panel of kWideXRows rows for each slab, aligned to kPanelAlignment.
#pragma once

#include "core/linear.h"

namespace thrud {

inline constexpr int kSummingWarps = 8;
inline constexpr int kSummingThreads = 32 * kSummingWarps;
inline constexpr int kCopyingThreads = 64;  // For the weight, and as many for x.
inline constexpr int kLinearThreads = kSummingThreads + 2 * kCopyingThreads;
inline constexpr int kMaxLinearStages = 8;
inline constexpr int kBarrierBytes = 256;  // Of shared memory, beside the stages.
inline constexpr int kWarpRows = 32;
inline constexpr int kSlab = 64;
inline constexpr int kPieceBytes = 16;  // Of one copy.
inline constexpr int kBankBytes = 128;  // Rows and stages are multiples of this.
inline constexpr int kSumRows = 16;     // Rows of x whose sums are added up at a time.

// The kernels take this many rows of x at a time.
inline constexpr int kNarrowXRows = 16;
inline constexpr int kWideXRows = 64;

inline constexpr int kPanelAlignment = 1024;

// The split alone decides the order of a row's additions, and every tile allows this one.
inline constexpr int kInvariantSplit = 2;

// A row of a stage spans all the banks, and its block scales are a whole piece.
THRUD_SHARED constexpr int least_depth(int bits) { return bits == 4 ? 256 : 128; }

struct LinearTiles {
  int32_t blocks;
  int32_t rows;
  int32_t depth;
  int32_t split;
  int32_t stages;
  int32_t x_rows;
  int32_t lead;  // The next kernel may start when a block's last pass has this many steps left.
  int32_t bits;  // Of a weight.
  bool wgmma;

  [[nodiscard]] THRUD_SHARED constexpr bool wide() const { return x_rows > kNarrowXRows; }

  [[nodiscard]] THRUD_SHARED constexpr int weight_bytes() const { return depth * bits / 8; }
  [[nodiscard]] THRUD_SHARED constexpr int x_bytes() const { return depth * 2; }
  [[nodiscard]] THRUD_SHARED constexpr int scale_bytes() const {
    return bits == 4 ? depth / kNvfp4Block : 0;
  }

  [[nodiscard]] THRUD_SHARED constexpr int x_at() const { return rows * weight_bytes(); }
  [[nodiscard]] THRUD_SHARED constexpr int scales_at() const { return x_at() + x_rows * x_bytes(); }

  // Apart from x_at(), since choosing between them at run time costs every call 0.1 us.
  [[nodiscard]] THRUD_SHARED constexpr int panels_at() const {
    return ceil_div(x_at(), kPanelAlignment) * kPanelAlignment;
  }

  // In floats, between the sums for one row of x and the next. The 4 spreads the banks.
  [[nodiscard]] THRUD_SHARED constexpr int sum_pitch() const { return ceil_div(rows, 16) * 16 + 4; }

  [[nodiscard]] THRUD_SHARED constexpr int stage_bytes() const {
    if (wgmma) return panels_at() + kWideXRows * x_bytes();
    const int sums = lesser(x_rows, kSumRows) * split * sum_pitch() * 4;
    return ceil_div(greater(scales_at() + rows * scale_bytes(), sums), kBankBytes) * kBankBytes;
  }
};

struct LinearLaunch {
  LinearTiles tiles;
  int32_t shared_bytes;
};

// One launch for an OverlappedProblem. Its first blocks serve the chain: the weight's rows from
// `split` on, and then the second weight. The others serve the rows before `split`.
struct OverlappedLaunch {
  LinearLaunch large;
  LinearLaunch side;
  LinearLaunch second;
};

inline constexpr int kMaxChainBlocks = 16;
inline constexpr int kChainFlagBytes = kMaxChainBlocks * kMaxChainBlocks * 8;

}  // namespace thrud

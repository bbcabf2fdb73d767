// How the CUDA linear kernel cuts up a problem, and what it keeps in shared memory.
//
// A block takes an equal run of the weight's rows, `rows` at a time (a pass), and walks along K
// `depth` values at a time (a step). Each step is copied into one stage of a ring:
//
//   | weight: rows x depth | x: x_rows x depth | NVFP4's block scales |
//
// A warp multiplies some of the rows by every split-th slab of 64 values. At the end of a pass the
// warps add up their sums, in a fixed order, in the stage that they have just used.
#pragma once

#include "core/linear.h"

namespace thrud {

inline constexpr int kLinearWarps = 8;
inline constexpr int kLinearThreads = 32 * kLinearWarps;
inline constexpr int kMaxLinearStages = 8;
inline constexpr int kSlab = 64;
inline constexpr int kPieceBytes = 16;  // Of one copy. Rows are padded by one, to spread the banks.
inline constexpr int kSumRows = 16;     // Rows of x whose sums are added up at a time.

// There are two kernels. This is the part of the product that one warp of each holds.
struct WarpTile {
  int weight_rows;
  int x_rows;
};

inline constexpr WarpTile kNarrowTile{32, 16};
inline constexpr WarpTile kWideTile{64, 64};

// The split alone decides the order of a row's additions, and every tile allows this one.
inline constexpr int kInvariantSplit = 2;

// A row of a stage spans all the banks, and its block scales are a whole piece.
THRUD_SHARED constexpr int least_depth(int bits) { return bits == 4 ? 256 : 128; }

// The wide kernel always has that split and depth.
struct LinearTiles {
  int32_t blocks;
  int32_t rows;
  int32_t depth;
  int32_t split;
  int32_t stages;
  int32_t x_rows;
  int32_t lead;  // The next kernel may start when a block has this many steps left.
  int32_t bits;  // Of a weight.
  bool wide;

  // The wide kernel has no registers to spare for keeping within a tile, so it reads whole 64s.
  [[nodiscard]] THRUD_SHARED constexpr int held(int count) const {
    return wide ? (count + 63) & ~63 : count;
  }

  [[nodiscard]] THRUD_SHARED constexpr int weight_bytes() const { return depth * bits / 8; }
  [[nodiscard]] THRUD_SHARED constexpr int x_bytes() const { return depth * 2; }
  [[nodiscard]] THRUD_SHARED constexpr int scale_bytes() const {
    return bits == 4 ? depth / kNvfp4Block : 0;
  }

  [[nodiscard]] THRUD_SHARED constexpr int weight_pitch() const {
    return weight_bytes() + kPieceBytes;
  }
  [[nodiscard]] THRUD_SHARED constexpr int x_pitch() const { return x_bytes() + kPieceBytes; }
  [[nodiscard]] THRUD_SHARED constexpr int x_at() const { return held(rows) * weight_pitch(); }
  [[nodiscard]] THRUD_SHARED constexpr int scales_at() const {
    return x_at() + held(x_rows) * x_pitch();
  }

  // In floats, between the sums for one row of x and the next. The 4 spreads the banks.
  [[nodiscard]] THRUD_SHARED constexpr int sum_pitch() const { return ceil_div(rows, 16) * 16 + 4; }

  [[nodiscard]] THRUD_SHARED constexpr int stage_bytes() const {
    return greater(scales_at() + held(rows) * scale_bytes(),
                   lesser(x_rows, kSumRows) * split * sum_pitch() * 4);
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

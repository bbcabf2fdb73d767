// How the CUDA linear kernel cuts up a problem, and what it keeps in shared memory.
//
// A block takes an equal run of the output's columns. It works on `rows` of the weight at a time (a
// pass), and walks along K `depth` values at a time (a step). With a gate, the first half of those
// rows are the gate's and the second half the up projection's. Each step is copied into one stage
// of a ring:
//
//   | weight: rows x depth | x: x_rows x depth | block scales |
//
// Some warps copy the weight and as many copy x. Each of the others multiplies its own rows by
// every split-th slab of 64 values. At the end of a pass they add up their sums, in a fixed order.
//
// Every block reads all of x, which costs more than the weight does when a block has few rows. So
// the blocks of a cluster can share their columns and divide K instead.
#pragma once

#include <array>

#include "core/linear.h"

namespace thrud {

inline constexpr int kMaxLinearStages = 8;
inline constexpr int kMaxLinearCluster = 4;
inline constexpr int kMaxSplit = 8;
inline constexpr int kMaxGridHeight = 65535;  // CUDA's limit on a grid's y and z.
inline constexpr int kBarrierBytes = 1024;    // Of shared memory, up to the first stage.
inline constexpr int kSlab = 64;
inline constexpr int kPieceBytes = 16;  // Of one copy.
inline constexpr int kBankBytes = 128;  // Rows and stages are multiples of this.
inline constexpr int kPanelAlignment = 1024;
inline constexpr int kMostBoxRows = 256;  // Of one copy by TMA.

// An MMA multiplies this many rows of the weight by this many of x.
inline constexpr int kMmaRows = 16;
inline constexpr int kMmaXRows = 8;

inline constexpr int kNarrowXRows = 16;
inline constexpr int kWideXRows = 64;

// The split alone decides the order of a row's additions, and every tile allows this one.
inline constexpr int kInvariantSplit = 2;

// With cp.async, this many threads copy the weight and as many copy x. With TMA, a warp does each.
inline constexpr int kCopyingThreads = 64;
THRUD_SHARED constexpr int copying_warps(bool tensor_copies) {
  return tensor_copies ? 2 : 2 * kCopyingThreads / 32;
}

inline constexpr int kPlainSummingWarps = 8;  // For a 16-bit weight, whatever its shape.
inline constexpr int kPlainThreads = 32 * kPlainSummingWarps + 2 * kCopyingThreads;

// A row of a stage spans all the banks, and its block scales are a whole piece.
THRUD_SHARED constexpr int least_depth(int bits) { return bits == 4 ? 256 : 128; }

// One of the compiled kernels.
struct LinearInstance {
  WeightFormat format;
  int32_t x_rows;  // It multiplies this many, however few there are.
  bool wgmma;

  static constexpr LinearInstance serving(WeightFormat format, int x_rows, bool wgmma) {
    if (format == WeightFormat::kPlain) {
      return {format, x_rows <= kNarrowXRows ? kNarrowXRows : kWideXRows, false};
    }
    if (wgmma) return {format, x_rows <= 48 ? 48 : kWideXRows, true};
    int width = kMmaXRows;
    while (width < x_rows) width *= 2;
    return {format, width, false};
  }

  [[nodiscard]] THRUD_SHARED constexpr bool plain() const { return format == WeightFormat::kPlain; }
  [[nodiscard]] THRUD_SHARED constexpr int bits() const {
    return weight_bits(format, Dtype::kBf16);
  }

  // A team is the warps that multiply together: one, or for wgmma four.
  [[nodiscard]] THRUD_SHARED constexpr int team_warps() const { return wgmma ? 4 : 1; }
  [[nodiscard]] THRUD_SHARED constexpr int team_rows() const { return wgmma ? 64 : 32; }

  // Of a block, copying warps included: as many as leave each thread the registers that it needs.
  [[nodiscard]] THRUD_SHARED constexpr int most_warps() const {
    if (plain()) return kPlainThreads / 32;
    if (wgmma) return 24;
    const int sum_sets = format == WeightFormat::kFp8Blocks ? 2 : 1;  // Scaled, and not yet.
    const int sums = sum_sets * x_rows;
    if (sums <= kNarrowXRows) return 20;
    return sums < kWideXRows ? 16 : 12;
  }

  [[nodiscard]] constexpr int most_teams(bool tensor_copies) const {
    return (most_warps() - copying_warps(tensor_copies)) / team_warps();
  }
};

struct LinearTiles {
  int32_t blocks;   // Or clusters of them.
  int32_t cluster;  // Blocks in each. If over 1, they have only one pass.
  int32_t rows;
  int32_t depth;
  int32_t split;
  int32_t stages;
  int32_t x_rows;
  int32_t summing_warps;
  int32_t sum_rows;    // Rows of x whose sums one block adds up at a time.
  bool tensor_copies;  // By TMA.
  bool more_follows;  // The block has another product to do, so the next kernel must not start yet.

  [[nodiscard]] constexpr int threads() const {
    return 32 * (summing_warps + copying_warps(tensor_copies));
  }
};

// Of the blocks that have the most.
constexpr int passes_of(const LinearProblem& problem, const LinearTiles& tiles) {
  return ceil_div(ceil_div(problem.columns(), tiles.blocks),
                  problem.gated ? tiles.rows / 2 : tiles.rows);
}

// In bytes. A 16-bit weight's stage has exactly its rows. A quantised one's has whole MMAs, so that
// the busier loop needs no bounds; what they make of the spare rows is never stored.
struct StageLayout {
  int32_t weight_width;
  int32_t x_width;
  int32_t scale_width;  // Of a row's block scales, or a band's.
  int32_t bands;        // The most that a run of rows can touch.
  int32_t panel_bytes;
  int32_t x_at;
  int32_t scales_at;
  int32_t sum_pitch;  // In float4s, between the sums for four rows of x and the next four.
  int32_t bytes;

  StageLayout() = default;
  constexpr StageLayout(const LinearInstance& instance, const LinearTiles& tiles, bool gated)
      : weight_width(tiles.depth * instance.bits() / 8), x_width(2 * tiles.depth) {
    const int whole_rows = ceil_div(tiles.rows, kMmaRows) * kMmaRows;
    const int rows = instance.plain() ? tiles.rows : whole_rows;
    const int per_word = values_per_scale_word(instance.format);
    scale_width = per_word == 0 ? 0 : tiles.depth / per_word * kScaleWordBytes;
    if (instance.format == WeightFormat::kNvfp4Swizzled) scale_width *= kSwizzledRows;
    const int halves = gated ? 2 : 1;
    bands = ceil_div(tiles.rows / halves - 1, kSwizzledRows) + 1;
    const int scale_rows = instance.format == WeightFormat::kNvfp4 ? rows : halves * bands;
    panel_bytes = rows * kBankBytes;
    x_at = rows * weight_width;
    scales_at = x_at + (instance.plain() ? tiles.x_rows : instance.x_rows) * x_width;
    sum_pitch = whole_rows + 4;  // The 4 spreads the banks.
    const int fewest_sums = tiles.split * sum_bytes(lesser(tiles.x_rows, kNarrowXRows));
    const int alignment = instance.plain() ? kBankBytes : kPanelAlignment;
    bytes =
        ceil_div(greater(scales_at + scale_rows * scale_width, fewest_sums), alignment) * alignment;
  }

  // Of one part of K.
  [[nodiscard]] THRUD_SHARED constexpr int sum_bytes(int x_rows) const {
    return ceil_div(x_rows, kMmaXRows) * kMmaXRows * sum_pitch * 4;
  }
};

// What the kernels for a quantised weight can use on a GPU.
struct LinearFeatures {
  bool tensor_copies;
  std::array<int, kMaxLinearCluster + 1> resident_clusters;  // How many of each size run at once.
};

struct LinearLaunch {
  LinearInstance instance;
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

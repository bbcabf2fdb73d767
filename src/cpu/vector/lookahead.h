// Prefetches the next tile while this one is worked on.
//
// Pages are scattered, so the processor cannot guess them, and it stalls on a burst of prefetches.
// So the inner loops ask for a few lines at a time, evenly over the work on a tile. They take the
// tile's blocks side by side, because misses in the TLB then overlap.
#pragma once

#include "cpu/vector/tile.h"

namespace thrud::cpu::THRUD_SET {

// Where the cache lines of a block's keys or values lie, from their start.
class BlockLines {
 public:
  // NOLINTNEXTLINE(*-member-init): only count_ offsets are read.
  BlockLines(const Cache& cache, Part part) {
    const BlockLayout layout = cache.block();
    const int bytes = part == Part::kKey ? layout.values_at() : layout.value_bytes;
    const int64_t stride = cache.side(part).token_stride;
    const bool one_run = format_info(cache.format).packed || stride * kBlockTokens == bytes;
    const int runs = one_run ? 1 : kBlockTokens;
    for (int run = 0; run < runs; ++run) {
      for (int at = 0; at < bytes / runs; at += kCacheLineBytes) {
        offsets_[count_++] = run * stride + at;
      }
    }
  }

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] const int64_t* offsets() const { return offsets_; }

 private:
  int64_t offsets_[block_layout(Format::kBf16, kHead512).key_bytes / kCacheLineBytes];
  int count_ = 0;
};

class Lookahead {
 public:
  // Spreads the lines over `fetches` calls of fetch(), and no more may be made.
  Lookahead(const Blocks& blocks, const BlockLines& lines, int fetches)
      : blocks_(blocks), offsets_(lines.offsets()), step_(lines.count() * kOneLine / fetches) {}

  // Asks for one line of each block.
  THRUD_INLINE void fetch() {
    constexpr int kSecondLevel = 2;  // It can wait for more lines at once than the first level.
    const int64_t offset = offsets_[place_ / kOneLine];
    place_ += step_;
    THRUD_UNROLL
    for (const uint8_t* block : blocks_.at) __builtin_prefetch(block + offset, 0, kSecondLevel);
  }

 private:
  static constexpr uint32_t kOneLine = 1 << 16;  // The place and its step are in fixed point.

  const Blocks& blocks_;
  const int64_t* offsets_;
  uint32_t step_;
  uint32_t place_ = 0;
};

}  // namespace thrud::cpu::THRUD_SET

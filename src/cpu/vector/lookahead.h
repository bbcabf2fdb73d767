// Prefetches the next tile while this one is worked on.
//
// Pages are scattered, so the processor cannot guess them, and it stalls on a burst of prefetches.
// So the tile's cache lines are listed in order, and the inner loops each ask for the next few.
#pragma once

#include "cpu/vector/tile.h"

namespace thrud::cpu::THRUD_SET {

// A place in a LineList.
class Lookahead {
 public:
  explicit Lookahead(const uint8_t* const* lines) : next_(lines) {}

  THRUD_INLINE void fetch(int count) {
    THRUD_UNROLL
    for (int i = 0; i < count; ++i) __builtin_prefetch(*next_++);
  }

  // Leaves the next `count` lines to whoever gets the result.
  Lookahead take(int count) { return Lookahead(std::exchange(next_, next_ + count)); }

 private:
  const uint8_t* const* next_;
};

class LineList {
 public:
  static constexpr int kCapacity =
      kTileBlocks * block_layout(Format::kBf16, kHead512).bytes() / kCacheLineBytes;

  // `count` is how many lines the loops will ask for, which may be more than the tile has.
  Lookahead list(const Cache& cache, const Tile& tile, int count) {
    const BlockLayout layout = cache.block();
    const uint8_t** end = lines_;
    for (int block = 0; block < kTileBlocks; ++block) {
      if (format_info(cache.format).packed) {
        end = add_run(end, tile.keys.at[block], layout.bytes());
      } else {
        end = add_rows(end, tile.keys.at[block], layout.key_bytes, cache.keys.token_stride);
        end = add_rows(end, tile.values.at[block], layout.value_bytes, cache.values.token_stride);
      }
    }
    while (end < lines_ + count) *end++ = tile.keys.at[0];
    return Lookahead(lines_);
  }

 private:
  static const uint8_t** add_run(const uint8_t** end, const uint8_t* run, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += kCacheLineBytes) *end++ = run + at;
    return end;
  }

  static const uint8_t** add_rows(const uint8_t** end, const uint8_t* block, int64_t bytes,
                                  int64_t stride) {
    if (stride * kBlockTokens == bytes) return add_run(end, block, bytes);
    for (int token = 0; token < kBlockTokens; ++token) {
      end = add_run(end, block + token * stride, bytes / kBlockTokens);
    }
    return end;
  }

  const uint8_t* lines_[kCapacity];
};

}  // namespace thrud::cpu::THRUD_SET

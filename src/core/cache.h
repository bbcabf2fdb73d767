// A checked cache, and where a token lies in it.
#pragma once

#include "core/formats.h"

namespace thrud {

// The keys or the values of a cache. In a packed cache `data` is their codes in the first block.
struct CacheSide {
  uint8_t* data;
  int64_t page_stride;  // Bytes.
  int64_t head_stride;
  int64_t block_stride;
  int64_t token_stride;  // Plain formats only.
  const float* scales;   // fp8 only; may be null.
  int32_t scale_stride;

  [[nodiscard]] THRUD_SHARED uint8_t* block(int page, int head, int block_in_page) const {
    return data + page * page_stride + head * head_stride + block_in_page * block_stride;
  }

  [[nodiscard]] THRUD_SHARED float scale(int head) const {
    const int index = head * scale_stride;
    return scales == nullptr ? 1.0F : scales[index];
  }
};

struct TokenPlace {
  int page;
  int block;  // In the page.
  int token;  // In the block.
};

struct Cache {
  CacheSide keys;
  CacheSide values;
  const float* key_offset;  // [kv_heads, key_dim]; either may be null.
  const float* key_gain;
  Format format;
  int32_t num_pages;
  int32_t page_size;
  Divisor page_blocks;
  int32_t kv_heads;
  HeadShape head;
  HeadShape stored;         // Wider than `head` where a packed format fills rows with zeros.
  const float* value_gain;  // [kv_heads, value_dim]; may be null.

  [[nodiscard]] THRUD_SHARED const CacheSide& side(Part part) const {
    return part == Part::kKey ? keys : values;
  }

  [[nodiscard]] THRUD_SHARED BlockLayout block() const { return block_layout(format, stored); }

  [[nodiscard]] THRUD_SHARED bool holds_page(int page) const {
    return static_cast<uint32_t>(page) < static_cast<uint32_t>(num_pages);
  }

  [[nodiscard]] THRUD_SHARED bool holds_slot(int64_t slot) const {
    return slot >= 0 && slot < int64_t{num_pages} * page_size;
  }

  [[nodiscard]] THRUD_SHARED TokenPlace place(int64_t slot) const {
    const auto page = static_cast<int>(slot / page_size);
    const auto offset = static_cast<int>(slot - int64_t{page} * page_size);
    return {page, offset / kBlockTokens, offset % kBlockTokens};
  }
};

inline constexpr int64_t kSkippedSlot = -1;

}  // namespace thrud

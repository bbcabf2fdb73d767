// The page decoder: plain and slow. It defines what a cache holds.
#pragma once

#include "core/cache.h"
#include "core/packed.h"
#include "core/rotation.h"
#include "core/tensor.h"

namespace thrud {

// One number of a block's keys or values, before any scale.
THRUD_SHARED float decode_number(Encoding encoding, const CacheSide& side, const uint8_t* block,
                                 int dim, int token, int channel) {
  const uint8_t* plain_row = block + token * side.token_stride;
  switch (encoding) {
    case Encoding::kBf16:
      return load_element(plain_row, Dtype::kBf16, channel);
    case Encoding::kFp16:
      return load_element(plain_row, Dtype::kFp16, channel);
    case Encoding::kE4m3:
      return decode_e4m3(plain_row[channel]);
    case Encoding::kE2m3:
      return packed::value_at<packed::E2m3>(block, dim, token, channel);
    case Encoding::kInt4:
      return packed::value_at<packed::Int4>(block, dim, token, channel);
  }
  return NAN;
}

// The row as stored, scale applied: a packed row is still transformed, and of the stored width.
template <class Real>
THRUD_SHARED void decode_stored(const Cache& cache, Part part, TokenPlace at, int head, Real* row) {
  const CacheSide& side = cache.side(part);
  const uint8_t* block = side.block(at.page, head, at.block);
  const FormatInfo info = format_info(cache.format);
  Real scale = side.scale(head);
  if (info.packed) {
    const uint8_t* scales = cache.keys.block(at.page, head, at.block) + cache.block().key_bytes;
    scale = load_element(scales, Dtype::kBf16, 2 * at.token + static_cast<int>(part));
  }
  const int dim = cache.stored.dim(part);
  for (int c = 0; c < dim; ++c) {
    row[c] = scale * decode_number(info.encoding(part), side, block, dim, at.token, c);
  }
}

// The row as attention sees it, with every transform undone. `row` has the stored width.
template <class Real>
THRUD_SHARED void decode_row(const Cache& cache, Part part, TokenPlace at, int head, Real* row) {
  decode_stored(cache, part, at, head, row);
  const FormatInfo info = format_info(cache.format);
  const bool key = part == Part::kKey;
  if (key ? info.packed : info.rotates_values()) unrotate(row, cache.stored.dim(part));
  const float* gain = key ? cache.key_gain : cache.value_gain;
  const int dim = cache.head.dim(part);
  for (int c = 0; c < dim; ++c) {
    const int index = head * dim + c;
    if (gain != nullptr) row[c] *= gain[index];
    if (key && cache.key_offset != nullptr) row[c] += cache.key_offset[index];
  }
}

// One token and head of thrud_read. `row` is scratch for kMaxHeadDim floats.
THRUD_SHARED void read_row(const Cache& cache, Part part, const int64_t* slots, int token, int head,
                           const Tensor& out, float* row) {
  const int64_t slot = slots[token];
  for (int c = 0; c < out.dim; ++c) row[c] = slot == kSkippedSlot ? 0.0F : NAN;
  if (cache.holds_slot(slot)) decode_row(cache, part, cache.place(slot), head, row);
  for (int c = 0; c < out.dim; ++c) store_element(out.row(token, head), out.dtype, c, row[c]);
}

}  // namespace thrud

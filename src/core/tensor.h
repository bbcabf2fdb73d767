// A checked [tokens, heads, dim] tensor.
#pragma once

#include "core/numbers.h"

namespace thrud {

enum class Dtype : int32_t { kBf16, kFp16, kFp32 };

THRUD_SHARED constexpr int bytes_of(Dtype dtype) { return dtype == Dtype::kFp32 ? 4 : 2; }

struct Tensor {
  uint8_t* data;
  int64_t token_stride;  // Bytes.
  int64_t head_stride;
  int32_t tokens;
  int32_t heads;
  int32_t dim;
  Dtype dtype;

  [[nodiscard]] THRUD_SHARED uint8_t* row(int token, int head) const {
    return data + token * token_stride + head * head_stride;
  }

  // Whether every row is. `bytes` is a power of two.
  [[nodiscard]] THRUD_SHARED bool is_aligned_to(int bytes) const {
    return ((reinterpret_cast<intptr_t>(data) | token_stride | head_stride) & (bytes - 1)) == 0;
  }
};

THRUD_SHARED float load_element(const uint8_t* row, Dtype dtype, int index) {
  if (dtype == Dtype::kFp32) return reinterpret_cast<const float*>(row)[index];
  const uint16_t code = reinterpret_cast<const uint16_t*>(row)[index];
  return dtype == Dtype::kBf16 ? decode_bf16(code) : decode_fp16(code);
}

THRUD_SHARED void store_element(uint8_t* row, Dtype dtype, int index, float x) {
  if (dtype == Dtype::kFp32) {
    reinterpret_cast<float*>(row)[index] = x;
  } else {
    reinterpret_cast<uint16_t*>(row)[index] =
        dtype == Dtype::kBf16 ? encode_bf16(x) : encode_fp16(x);
  }
}

}  // namespace thrud

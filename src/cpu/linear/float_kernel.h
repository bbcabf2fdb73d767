// The kernel of an instruction set whose operands are float32. Its Isa widens kLanes stored values.
#pragma once

#include "cpu/linear/product.h"

namespace thrud::cpu::THRUD_SET {

template <Dtype kType>
struct PlainCodec {
  static constexpr int kBits = 8 * bytes_of(kType);
  static constexpr float kFactor = 1;

  static THRUD_INLINE Floats decode(const uint8_t* from, const uint8_t* /*scales*/, int /*k*/) {
    if constexpr (kType == Dtype::kFp32) return load<Floats>(from);
    if constexpr (kType == Dtype::kBf16) return as<Floats>(Isa::widen_halves(from) << 16);
    return Isa::widen_fp16(load<HalfWidth>(from));
  }
};

// A code's exponent and mantissa become the low exponent bits and high mantissa bits of an fp16.
struct Fp8Codec {
  static constexpr int kBits = 8;
  static constexpr float kFactor = 0x1p8F;

  static THRUD_INLINE Floats decode(const uint8_t* from, const uint8_t* /*scales*/, int /*k*/) {
    return Isa::widen_fp16(Isa::widen_signed_bytes(from) << 7 & 0xBF80);
  }
};

struct Fp8BlocksCodec : Fp8Codec {
  static THRUD_INLINE Floats decode(const uint8_t* from, const uint8_t* scales, int k) {
    return Fp8Codec::decode(from, scales, k) * load_element(scales, Dtype::kFp32, k / kFp8Block);
  }
};

struct Int8Codec {
  static constexpr int kBits = 8;
  static constexpr float kFactor = 1;

  static THRUD_INLINE Floats decode(const uint8_t* from, const uint8_t* /*scales*/, int /*k*/) {
    return __builtin_convertvector(Isa::widen_int8(from), Floats);
  }
};

template <WeightFormat kFormat>
struct Nvfp4Codec {
  static constexpr int kBits = 4;
  static constexpr float kFactor = 1;

  static THRUD_INLINE Floats decode(const uint8_t* from, const uint8_t* scales, int k) {
    uint32_t words[2] = {};
    memcpy(words, from, kLanes / 2);
    const Words lanes = lane_numbers();
    const Words codes = (lanes < 8 ? Words{} + words[0] : Words{} + words[1]) >> (lanes % 8 * 4);
    const Words magnitudes = codes & 7;
    constexpr uint32_t kHalf = 0x3F000000;  // The one subnormal.
    const Words bits = magnitudes < 2 ? -magnitudes & kHalf : (magnitudes << 22) + kHalf;
    const int block = k / kNvfp4Block;
    const int scale_at =
        block / kScaleWordBytes * scale_word_stride(kFormat) + block % kScaleWordBytes;
    return as<Floats>(bits | (codes & 8) << 28) * decode_e4m3(scales[scale_at]);
  }
};

inline void prepare_row(const LinearProblem& problem, int row, WrittenRows to) {
  if (problem.dtype == Dtype::kBf16)
    return prepare_with<PlainCodec<Dtype::kBf16>>(problem, row, to);
  if (problem.dtype == Dtype::kFp16)
    return prepare_with<PlainCodec<Dtype::kFp16>>(problem, row, to);
  prepare_with<PlainCodec<Dtype::kFp32>>(problem, row, to);
}

inline auto multiplier_for(WeightFormat format, Dtype dtype) {
  switch (format) {
    case WeightFormat::kFp8:
      return &multiply_with<Fp8Codec>;
    case WeightFormat::kFp8Blocks:
      return &multiply_with<Fp8BlocksCodec>;
    case WeightFormat::kInt8:
      return &multiply_with<Int8Codec>;
    case WeightFormat::kNvfp4:
      return &multiply_with<Nvfp4Codec<WeightFormat::kNvfp4>>;
    case WeightFormat::kNvfp4Swizzled:
      return &multiply_with<Nvfp4Codec<WeightFormat::kNvfp4Swizzled>>;
    case WeightFormat::kPlain:
      break;
  }
  if (dtype == Dtype::kBf16) return &multiply_with<PlainCodec<Dtype::kBf16>>;
  if (dtype == Dtype::kFp16) return &multiply_with<PlainCodec<Dtype::kFp16>>;
  return &multiply_with<PlainCodec<Dtype::kFp32>>;
}

inline void multiply(const LinearProblem& problem, Rows x, int first_row, int end_row) {
  multiplier_for(problem.weight.format, problem.dtype)(problem, x, first_row, end_row);
}

inline constexpr LinearKernel kKernel{Isa::kOperandBytes, 1, prepare_row, multiply};

}  // namespace thrud::cpu::THRUD_SET

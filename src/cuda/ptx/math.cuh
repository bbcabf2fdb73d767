// Arithmetic, conversions and mma.sync. A uint32_t holds two 16-bit numbers, the first one low.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/tensor.h"
#include "cuda/ptx/arch.cuh"

namespace thrud::cuda::ptx {

THRUD_DEVICE float exp2_fast(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

THRUD_DEVICE float log2_fast(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Unlike fmaxf, it keeps a NaN.
THRUD_DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

THRUD_DEVICE uint32_t max_of_fp16_pairs(uint32_t a, uint32_t b) {
  asm("max.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

THRUD_DEVICE uint32_t max_of_bf16_pairs(uint32_t a, uint32_t b) {
  asm("max.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

THRUD_DEVICE uint32_t sum_of_fp16_pairs(uint32_t a, uint32_t b) {
  asm("add.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

THRUD_DEVICE uint32_t fma_of_fp16_pairs(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// (x & mask) | rest, kept as one instruction.
THRUD_DEVICE uint32_t masked_or(uint32_t x, uint32_t mask, uint32_t rest) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(x) : "r"(mask), "r"(rest));
  return x;
}

THRUD_DEVICE uint32_t pack(Dtype dtype, float low, float high) {
  // Both and then a choice, or a run-time dtype would cost a branch for every pair.
  const auto as_bf16 = bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
  const auto as_fp16 = bits_as<uint32_t>(__floats2half2_rn(low, high));
  return dtype == Dtype::kBf16 ? as_bf16 : as_fp16;
}

THRUD_DEVICE float2 unpack(Dtype dtype, uint32_t pair) {
  const float2 as_fp16 = __half22float2(reinterpret_cast<const __half2&>(pair));
  const bool bf16 = dtype == Dtype::kBf16;
  return {bf16 ? bits_as<float>(pair << 16) : as_fp16.x,
          bf16 ? bits_as<float>(pair & ~0xFFFFU) : as_fp16.y};
}

THRUD_DEVICE uint32_t fp16_from_e4m3(uint16_t pair) {
  uint32_t x = 0;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(x) : "h"(pair));
  return x;
}

// A 16 x 16 left operand. With g = lane / 4 and c = lane % 4, its registers hold columns 2c and
// 2c + 1 of rows g and g + 8, and then columns 2c + 8 and 2c + 9 of the same rows.
struct Fragment {
  uint32_t x[4];
};

// d (16 x 8) += a (16 x 16) b (16 x 8).
template <Dtype kType>
THRUD_DEVICE void mma(float* d, const Fragment& a, uint32_t b0, uint32_t b1) {
#define THRUD_MMA(type)                                                      \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a.x[0]), "r"(a.x[1]), "r"(a.x[2]), "r"(a.x[3]), "r"(b0), "r"(b1))
  if constexpr (kType == Dtype::kBf16) {
    THRUD_MMA("bf16");
  } else {
    THRUD_MMA("f16");
  }
#undef THRUD_MMA
}

}  // namespace thrud::cuda::ptx

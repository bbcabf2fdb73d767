// From a weight's bytes in shared memory to the MMA's left operand.
//
// A codec turns a slab of one row into eight pairs for each of four lanes, in x's type, and exactly
// but for kFactor. The four lanes g read row (g * kRowStep) % 8 + (g * kRowStep) / 8, which avoids
// bank conflicts.
#pragma once

#include <type_traits>

#include "core/linear_tiles.h"
#include "cuda/ptx/math.cuh"

namespace thrud::cuda::projection {

// Which values of a slab lane c of the four gets.
enum class KOrder : uint8_t {
  kByLane,  // 16c to 16c + 15. A sum does not care about the order, so long as x's is the same.
  kMma      // Pair c of every eight values. wgmma reads x itself, so it needs this one.
};

inline constexpr int kLaneValues = kSlab / 4;
using LanePairs = uint32_t[kLaneValues / 2];

// A slab of one row in a panel.
struct SlabRow {
  const uint8_t* panel;
  int place;              // Of its first byte, swizzled.
  const uint8_t* scales;  // Its word of block scales.

  template <class Words>
  [[nodiscard]] THRUD_DEVICE Words load(int byte) const {
    return *reinterpret_cast<const Words*>(panel + (place ^ byte));
  }
};

THRUD_DEVICE int quarter() { return ptx::lane_index() % 4; }

template <Dtype kType>
THRUD_DEVICE uint32_t fma_of_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (kType == Dtype::kFp16) return ptx::fma_of_fp16_pairs(a, b, c);
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// sm_80 has no mul.bf16x2. Adding -0 changes nothing.
template <Dtype kType>
THRUD_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return fma_of_pairs<kType>(a, b, 0x80008000);
}

// Unlike __byte_perm, it fills a byte with the sign of its source if bit 3 of the selector is set.
THRUD_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// Each half of `signed_bytes` holds a byte, extended by its sign, that begins with a float's sign,
// kExponentBits of exponent and kMantissaBits of mantissa. These become the low exponent bits and
// high mantissa bits of kType. That keeps subnormals, and leaves the value too small by the
// difference of the exponents' biases.
template <Dtype kType, int kExponentBits, int kMantissaBits>
THRUD_DEVICE uint32_t widen(uint32_t signed_bytes) {
  constexpr int kFieldBits = kExponentBits + kMantissaBits;
  constexpr int kLowestBit = (kType == Dtype::kBf16 ? 7 : 10) - kMantissaBits;
  constexpr uint32_t kKept = 0x8000 | ((1U << kFieldBits) - 1) << kLowestBit;
  return signed_bytes << (kLowestBit + kFieldBits - 7) & kKept * 0x10001;
}

// Gives e4m3's values in bf16, and 2^-8 of them in fp16.
template <Dtype kType>
THRUD_DEVICE uint32_t widen_e4m3(uint32_t signed_bytes) {
  constexpr uint32_t kTwoTo120 = 0x7B807B80;  // Too large to leave until after the sum.
  const uint32_t small = widen<kType, 4, 3>(signed_bytes);
  return kType == Dtype::kBf16 ? multiply_pairs<kType>(small, kTwoTo120) : small;
}

// A byte becomes the low mantissa bits of a number whose last place is 1, and the rest is taken
// off.
template <Dtype kType>
THRUD_DEVICE uint32_t widen_int8(uint32_t bytes) {
  if constexpr (kType == Dtype::kFp16) {
    constexpr uint32_t kOnes = 0x3C003C00, k1152 = 0x64806480, kMinus1152 = 0xE480E480;
    return fma_of_pairs<kType>((bytes & 0x00FF00FF) ^ k1152, kOnes, kMinus1152);
  }
  // bf16 has room for seven bits, above 128. The sign makes what is taken off 128 or 256.
  constexpr uint32_t kMinusOnes = 0xBF80BF80, k128 = 0x43004300;
  return fma_of_pairs<kType>(ptx::masked_or(bytes, 0x00800080, k128), kMinusOnes,
                             ptx::masked_or(bytes, 0x007F007F, k128));
}

// ldmatrix reads these as they are.
template <Dtype kDtype>
struct PlainCodec {
  static constexpr WeightFormat kFormat = WeightFormat::kPlain;
  static constexpr Dtype kType = kDtype;
  static constexpr int kRowStep = 1;
  static constexpr float kFactor = 1;
};

template <WeightFormat kWeightFormat, Dtype kDtype>
struct ByteCodec {
  static constexpr WeightFormat kFormat = kWeightFormat;
  static constexpr Dtype kType = kDtype;
  static constexpr int kRowStep = 4;
  static constexpr float kFactor =
      kFormat == WeightFormat::kInt8 || kType == Dtype::kBf16 ? 1 : 0x1p8F;

  template <KOrder kOrder>
  static THRUD_DEVICE void decode(const SlabRow& row, LanePairs& pairs) {
    if constexpr (kOrder == KOrder::kByLane) {
      const auto words = row.load<uint4>(kLaneValues * quarter());
#pragma unroll
      for (int i = 0; i < 8; ++i) pairs[i] = pair_of((&words.x)[i / 2], 0, i % 2);
    } else {
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const auto words = row.load<uint4>(8 * i);
        pairs[i] = pair_of(words.x, words.y, quarter());
        pairs[i + 1] = pair_of(words.z, words.w, quarter());
      }
    }
  }

 private:
  // Pair `index` of eight bytes.
  static THRUD_DEVICE uint32_t pair_of(uint32_t low, uint32_t high, int index) {
    const uint32_t signed_bytes = permute_bytes(low, high, 0x9180 + 0x2222 * index);
    return kFormat == WeightFormat::kInt8 ? widen_int8<kType>(signed_bytes)
                                          : widen_e4m3<kType>(signed_bytes);
  }
};

// e2m1 times its block's scale. The product has six bits, so it is exact.
template <Dtype kDtype>
struct Nvfp4Codec {
  static constexpr WeightFormat kFormat = WeightFormat::kNvfp4;
  static constexpr Dtype kType = kDtype;
  static constexpr int kRowStep = 2;
  static constexpr float kFactor = 0x1p8F;

  template <KOrder kOrder>
  static THRUD_DEVICE void decode(const SlabRow& row, LanePairs& pairs) {
    static_assert(kLaneValues == kNvfp4Block);
    if constexpr (kOrder == KOrder::kByLane) {
      const auto words = row.load<uint2>(kLaneValues / 2 * quarter());
      const uint32_t scale = lifted(permute_bytes(row.scales[quarter()], 0, 0x8080));
#pragma unroll
      for (int i = 0; i < 8; ++i) pairs[i] = pair_of((&words.x)[i / 4], i % 4, scale);
    } else {
      const uint32_t codes = *reinterpret_cast<const uint32_t*>(row.scales);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto words = row.load<uint4>(kPieceBytes * half);
        const uint32_t scales = lifted(permute_bytes(codes, 0, 0x9180 + 0x2222 * half));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          pairs[4 * half + i] =
              pair_of((&words.x)[i], quarter(), __byte_perm(scales, 0, i < 2 ? 0x1010 : 0x3232));
        }
      }
    }
  }

 private:
  // The codes arrive 2^126 or 2^14 too small. Their scales make up all of that but kFactor.
  static THRUD_DEVICE uint32_t lifted(uint32_t signed_scales) {
    constexpr uint32_t kLift = kType == Dtype::kBf16 ? 0x7A807A80 : 0x74007400;  // 2^118 or 2^14.
    return multiply_pairs<kType>(widen_e4m3<kType>(signed_scales), kLift);
  }

  // A byte begins with its second code, and after a shift by four with its first.
  static THRUD_DEVICE uint32_t pair_of(uint32_t word, int byte, uint32_t scale) {
    const uint32_t signed_bytes = permute_bytes(word << 4, word, 0xC480 + 0x1111 * byte);
    return multiply_pairs<kType>(widen<kType, 2, 1>(signed_bytes), scale);
  }
};

template <WeightFormat kFormat, Dtype kType>
using QuantisedCodec =
    std::conditional_t<is_nvfp4(kFormat), Nvfp4Codec<kType>, ByteCodec<kFormat, kType>>;

}  // namespace thrud::cuda::projection

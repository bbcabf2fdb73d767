// NEON with its dot products of bytes, which Orin, Thor and Spark all have. portable.cpp says what
// each operation does.
#include "cpu/kernels.h"

#ifdef __aarch64__

#include <arm_neon.h>

// A build for a later processor has them already, and GCC cannot inline into an earlier target.
#ifndef __ARM_FEATURE_DOTPROD
#define THRUD_RAISES_TARGET
THRUD_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

#define THRUD_SET neon
#define THRUD_VECTOR_BYTES 16
#include "cpu/vector/types.h"

namespace thrud::cpu::neon {

struct Isa {
  static constexpr int kProductRows = 4;
  static constexpr int kProductVectors = 4;
  static constexpr int kProductCells = 4;
  using SmallIntegerCells = Bytes;

  static Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }

  // Adds to each lane of `sum` the products of its four bytes in b with those of a's lane kLane.
  template <int kLane>
  static Ints add_dot_product(Bytes a, Bytes b, Ints sum) {
    return vdotq_laneq_s32(sum, b, a, kLane);
  }

  // Each lane of a and b is two int16. The lane's result is their low bytes: a's, then b's.
  static Bytes join_pairs(Ints a, Ints b) {
    constexpr uint8x16_t kOrder = {0, 2, 16, 18, 4, 6, 20, 22, 8, 10, 24, 26, 12, 14, 28, 30};
    return vqtbl2q_s8({{as<Bytes>(a), as<Bytes>(b)}}, kOrder);
  }

  // The low (0) or the high (1) byte of each number of a, then of b.
  static Bytes narrow(Shorts a, Shorts b, int byte) {
    return byte == 0 ? vuzp1q_s8(as<Bytes>(a), as<Bytes>(b))
                     : vuzp2q_s8(as<Bytes>(a), as<Bytes>(b));
  }

  static Shorts narrow(Ints a, Ints b) { return vuzp1q_s16(as<Shorts>(a), as<Shorts>(b)); }

  static bool any_greater(Floats a, Floats b) { return vmaxvq_u32(vcgtq_f32(a, b)) != 0; }

  static Ints round(Floats x) { return vcvtnq_s32_f32(x); }

  static Several<Floats, 2> split_fp16(Words pairs) {
    return {vcvt_f32_f16(as<float16x4_t>(vmovn_u32(pairs))),
            vcvt_f32_f16(as<float16x4_t>(vshrn_n_u32(pairs, 16)))};
  }

  static Several<Words, 4> load_columns(const uint8_t* rows, int64_t stride) {
    const auto row = [&](int i) { return load<Words>(rows + i * stride); };
    const auto even01 = as<uint64x2_t>(vtrn1q_u32(row(0), row(1)));
    const auto odd01 = as<uint64x2_t>(vtrn2q_u32(row(0), row(1)));
    const auto even23 = as<uint64x2_t>(vtrn1q_u32(row(2), row(3)));
    const auto odd23 = as<uint64x2_t>(vtrn2q_u32(row(2), row(3)));
    return {as<Words>(vtrn1q_u64(even01, even23)), as<Words>(vtrn1q_u64(odd01, odd23)),
            as<Words>(vtrn2q_u64(even01, even23)), as<Words>(vtrn2q_u64(odd01, odd23))};
  }

  static Several<Words, 4> load_columns(const uint8_t* rows) {
    const uint32x4x4_t words = vld4q_u32(reinterpret_cast<const uint32_t*>(rows));
    return {words.val[0], words.val[1], words.val[2], words.val[3]};
  }

  static Words load_row_pair(const uint8_t* rows) {
    const auto row = [&](int i) {
      return vcombine_u16(load<uint16x4_t>(rows + 16 * i), uint16x4_t{});
    };
    return as<Words>(vzip1q_u16(row(0), row(1)));
  }

  static Shorts low_bytes(Bytes x) { return as<Shorts>(as<Halves>(x) << 8) >> 8; }

  static Bytes decode_e2m3(Words nibbles, Words pairs, Words j) {
    const Bytes lows = vtrn1q_s8(as<Bytes>(pairs), as<Bytes>(pairs));
    const Bytes signs = vtrn2q_s8(as<Bytes>(pairs), as<Bytes>(pairs));
    const auto bit = as<Bytes>(bits_of_codes(j));
    const int8x16x2_t table = {{load<Bytes>(kE2m3Eighths[0]), load<Bytes>(kE2m3Eighths[1])}};
    const uint8x16_t index = vsliq_n_u8(as<uint8x16_t>(nibbles), vtstq_s8(lows, bit) & 1, 4);
    const Bytes magnitude = vqtbl2q_s8(table, index);
    return vbslq_s8(vtstq_s8(signs, bit), -magnitude, magnitude);
  }
};

}  // namespace thrud::cpu::neon

#include "cpu/vector/byte_product.h"
#include "cpu/vector/table.h"

#ifdef THRUD_RAISES_TARGET
THRUD_END_TARGET
#endif

const thrud::cpu::Kernels& thrud::cpu::neon_kernels() { return neon::kKernels; }

#endif

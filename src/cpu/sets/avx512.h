// What the two AVX-512 sets share. Like vector/, it is included with the target switched on.
#pragma once

#define THRUD_VECTOR_BYTES 64
#include "cpu/vector/types.h"

namespace thrud::cpu::THRUD_SET {

struct Avx512 {
  static constexpr int kProductRows = 6;
  static constexpr int kProductVectors = 4;
  static constexpr int kProductCells = 1;
  using SmallIntegerCells = Ints;

  static Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }

  // Each lane of a and b is two int16. Adds both products to the lane's sum.
  static Ints multiply_add(Ints a, Ints b, Ints sum) {
    return as<Ints>(_mm512_dpwssd_epi32(raw(sum), raw(a), raw(b)));
  }

  static bool any_greater(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ) != 0; }

  static Ints round(Floats x) { return as<Ints>(_mm512_cvtps_epi32(x)); }

  // The nearest whole number, and what is left. An infinity leaves 0.
  static Several<Floats, 2> split_whole(Floats x) {
    constexpr int kToNearest = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
    const Floats fraction = _mm512_reduce_ps(x, kToNearest);
    // A plain subtraction could be fused with a product that made x, and would not be whole.
    return {_mm512_sub_round_ps(x, fraction, kToNearest), fraction};
  }

  static Floats times_two_to_the(Floats x, Floats whole) { return _mm512_scalef_ps(x, whole); }

  // The lanes of a, then of b.
  static Shorts narrow(Ints a, Ints b) {
    const __m512i order = _mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7);
    return as<Shorts>(_mm512_permutexvar_epi64(order, _mm512_packs_epi32(raw(a), raw(b))));
  }

  static Several<Floats, 2> split_fp16(Words pairs) {
    const Words evens = (lane_numbers() & 7) * 0x00040004 + 0x00020000;
    const Words order = evens + (lane_numbers() >> 3) * 0x00010001;
    const __m512i sorted = _mm512_permutexvar_epi16(raw(order), raw(pairs));
    return {_mm512_cvtph_ps(_mm512_castsi512_si256(sorted)),
            _mm512_cvtph_ps(_mm512_extracti64x4_epi64(sorted, 1))};
  }

  static Several<Words, 4> load_columns(const uint8_t* rows, int64_t stride) {
    Several<Words, 4> joined;
    THRUD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint8_t* first = rows + stride * 4 * i;
      __m512i four = _mm512_castsi128_si512(load<__m128i>(first));
      four = _mm512_inserti32x4(four, load<__m128i>(first + stride), 1);
      four = _mm512_inserti32x4(four, load<__m128i>(first + 2 * stride), 2);
      joined.at[i] = as<Words>(_mm512_inserti32x4(four, load<__m128i>(first + 3 * stride), 3));
    }
    return columns_of(joined.at[0], joined.at[1], joined.at[2], joined.at[3]);
  }

  static Several<Words, 4> load_columns(const uint8_t* rows) {
    return columns_of(load<Words>(rows), load<Words>(rows + 64), load<Words>(rows + 128),
                      load<Words>(rows + 192));
  }

  static Shorts low_bytes(Bytes x) {
    return as<Shorts>(_mm512_maddubs_epi16(_mm512_set1_epi16(1), raw(x)));
  }

 protected:
  template <class Vector>
  static __m512i raw(Vector x) {
    return as<__m512i>(x);
  }

 private:
  static Words pick(Words a, Words b, Words index) {
    return as<Words>(_mm512_permutex2var_epi32(raw(a), raw(index), raw(b)));
  }

  // Each argument is four rows of four words.
  static Several<Words, 4> columns_of(Words a, Words b, Words c, Words d) {
    const Words two_columns = (lane_numbers() & 7) * 4 + (lane_numbers() >> 3);
    const Words low_halves = (lane_numbers() & 7) + (lane_numbers() >> 3) * 16;
    const Words upper01 = pick(a, b, two_columns);
    const Words lower01 = pick(c, d, two_columns);
    const Words upper23 = pick(a, b, two_columns + 2);
    const Words lower23 = pick(c, d, two_columns + 2);
    return {pick(upper01, lower01, low_halves), pick(upper01, lower01, low_halves + 8),
            pick(upper23, lower23, low_halves), pick(upper23, lower23, low_halves + 8)};
  }
};

}  // namespace thrud::cpu::THRUD_SET

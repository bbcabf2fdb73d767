// AVX2 with FMA and F16C. portable.cpp says what each operation does.
#include "cpu/kernels.h"

#ifdef __x86_64__

#include <immintrin.h>

THRUD_BEGIN_TARGET("avx2,fma,f16c")

#define THRUD_SET avx2
#define THRUD_VECTOR_BYTES 32
#include "cpu/vector/types.h"

namespace thrud::cpu::avx2 {

struct Isa {
  static constexpr int kProductRows = 6;
  static constexpr int kProductVectors = 2;
  static constexpr int kProductCells = 4;
  using SmallIntegerCells = Ints;

  static Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

  // Each lane of a and b is two int16. Adds both products to the lane's sum.
  static Ints multiply_add(Ints a, Ints b, Ints sum) {
    sum += as<Ints>(_mm256_madd_epi16(raw(a), raw(b)));
    asm("" : "+x"(sum));  // Otherwise GCC regroups the sums of an unrolled loop, and spills them.
    return sum;
  }

  static bool any_greater(Floats a, Floats b) { return _mm256_movemask_ps(as<Floats>(a > b)) != 0; }

  static Ints round(Floats x) { return as<Ints>(_mm256_cvtps_epi32(x)); }

  // The lanes of a, then of b.
  static Shorts narrow(Ints a, Ints b) {
    return as<Shorts>(swap_middle_quarters(_mm256_packs_epi32(raw(a), raw(b))));
  }

  static Several<Floats, 2> split_fp16(Words pairs) {
    const __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const __m256i sorted = swap_middle_quarters(look_up(raw(pairs), twice(order)));
    return {_mm256_cvtph_ps(_mm256_castsi256_si128(sorted)),
            _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1))};
  }

  static Several<Words, 4> load_columns(const uint8_t* rows, int64_t stride) {
    __m256i row[4];
    THRUD_UNROLL
    for (int i = 0; i < 4; ++i) {
      row[i] = _mm256_setr_m128i(load<__m128i>(rows + i * stride),
                                 load<__m128i>(rows + (i + 4) * stride));
    }
    const __m256i low01 = _mm256_unpacklo_epi32(row[0], row[1]);
    const __m256i low23 = _mm256_unpacklo_epi32(row[2], row[3]);
    const __m256i high01 = _mm256_unpackhi_epi32(row[0], row[1]);
    const __m256i high23 = _mm256_unpackhi_epi32(row[2], row[3]);
    return {as<Words>(_mm256_unpacklo_epi64(low01, low23)),
            as<Words>(_mm256_unpackhi_epi64(low01, low23)),
            as<Words>(_mm256_unpacklo_epi64(high01, high23)),
            as<Words>(_mm256_unpackhi_epi64(high01, high23))};
  }

  static Several<Words, 4> load_columns(const uint8_t* rows) { return load_columns(rows, 16); }

  static Words load_row_pair(const uint8_t* rows) {
    const __m128i order = _mm_setr_epi8(0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15);
    return as<Words>(look_up(swap_middle_quarters(load<__m256i>(rows)), twice(order)));
  }

  static Shorts low_bytes(Bytes x) {
    return as<Shorts>(_mm256_maddubs_epi16(_mm256_set1_epi16(1), raw(x)));
  }

  static Bytes decode_e2m3(Words nibbles, Words pairs, Words j) {
    // Two copies of a byte, which a shift by j leaves with the bits of codes j and j + 2 on top.
    constexpr uint16_t kTwoCopies = 0x0401;
    constexpr uint32_t kNeverZero = 0x01010101;  // A byte of 0 would clear the number, not keep it.
    const auto lows = as<Words>((as<Halves>(pairs) & 0xFF) * kTwoCopies);
    const auto signs = as<Words>((as<Halves>(pairs) >> 8) * kTwoCopies) | kNeverZero;
    const __m256i index = raw(nibbles & 0x0F0F0F0F);
    const __m256i even = look_up(twice(load<__m128i>(kE2m3Eighths[0])), index);
    const __m256i odd = look_up(twice(load<__m128i>(kE2m3Eighths[1])), index);
    const __m256i magnitude = _mm256_blendv_epi8(even, odd, raw(lows << j));
    return as<Bytes>(_mm256_sign_epi8(magnitude, raw(signs << j)));
  }

 private:
  template <class Vector>
  static __m256i raw(Vector x) {
    return as<__m256i>(x);
  }
  static __m256i twice(__m128i x) { return _mm256_setr_m128i(x, x); }
  static __m256i look_up(__m256i table, __m256i index) { return _mm256_shuffle_epi8(table, index); }
  static __m256i swap_middle_quarters(__m256i x) { return _mm256_permute4x64_epi64(x, 0xD8); }
};

}  // namespace thrud::cpu::avx2

#include "cpu/vector/table.h"

THRUD_END_TARGET

const thrud::cpu::Kernels& thrud::cpu::avx2_kernels() { return avx2::kKernels; }

#endif

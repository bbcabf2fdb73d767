// AVX-512 with VNNI, from Cascade Lake on. portable.cpp says what each operation does.
#include "cpu/kernels.h"

#ifdef __x86_64__

#include "cpu/intrinsics.h"

THRUD_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

#define THRUD_SET avx512
#include "cpu/sets/avx512.h"

namespace thrud::cpu::avx512 {

struct Isa : Avx512 {
  static Words load_row_pair(const uint8_t* rows) {
    const Words order = (lane_numbers() & 7) * 0x00010001 + 0x00080000;
    return as<Words>(
        _mm512_permutexvar_epi16(raw(order), _mm512_castsi256_si512(load<__m256i>(rows))));
  }

  static Bytes decode_e2m3(Words nibbles, Words pairs, Words j) {
    const auto is_set = [&](int byte) {
      const Words lows = (lane_numbers() & 3) * 0x04040404 + 0x02020000;
      const __m512i twice = _mm512_shuffle_epi8(raw(pairs), raw(lows + 0x01010101U * byte));
      return _mm512_test_epi8_mask(twice, raw(bits_of_codes(j)));
    };
    const __m512i index = raw(nibbles & 0x0F0F0F0F);
    const __m512i even = _mm512_broadcast_i32x4(load<__m128i>(kE2m3Eighths[0]));
    const __m512i odd = _mm512_broadcast_i32x4(load<__m128i>(kE2m3Eighths[1]));
    const __m512i magnitude =
        _mm512_mask_shuffle_epi8(_mm512_shuffle_epi8(even, index), is_set(0), odd, index);
    return as<Bytes>(_mm512_mask_sub_epi8(magnitude, is_set(1), _mm512_setzero_si512(), magnitude));
  }
};

}  // namespace thrud::cpu::avx512

#include "cpu/vector/table.h"

THRUD_END_TARGET

const thrud::cpu::Kernels& thrud::cpu::avx512_kernels() { return avx512::kKernels; }

#endif

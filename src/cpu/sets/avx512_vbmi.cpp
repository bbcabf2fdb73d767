// AVX-512 with VBMI and GFNI: Ice Lake, Zen 4 and later. They unpack the packed formats in fewer
// instructions. All else is avx512.cpp's.
#include "cpu/kernels.h"

#ifdef __x86_64__

#include "cpu/intrinsics.h"

THRUD_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,gfni")

#define THRUD_SET avx512_vbmi
#include "cpu/sets/avx512.h"

namespace thrud::cpu::avx512_vbmi {

// Eight times each e2m3 number, by its nibble, its sign (16) and its lowest bit (32).
inline constexpr auto kEighths = [] {
  Several<int8_t, 64> table{};
  for (int i = 0; i < 64; ++i) {
    table.at[i] = static_cast<int8_t>(kE2m3Eighths[i / 32][i % 16] * (i / 16 % 2 == 0 ? 1 : -1));
  }
  return table;
}();

struct Isa : Avx512 {
  static Words load_row_pair(const uint8_t* rows) {
    const Words order = (lane_numbers() & 7) * 0x02020202 + 0x11100100;
    return as<Words>(
        _mm512_permutexvar_epi8(raw(order), _mm512_castsi256_si512(load<__m256i>(rows))));
  }

  static Bytes decode_e2m3(Words nibbles, Words pairs, Words j) {
    // Transposes each 64 bits, which are four words, as 8 x 8. Then word u's code j has its sign
    // and its lowest bit side by side, from bit 8j + 6 - 2u.
    const __m512i transposed =
        _mm512_gf2p8affine_epi64_epi8(_mm512_set1_epi64(0x0102040810204080), raw(pairs), 0);
    // Each byte takes eight bits from 4 before its own two, modulo 64.
    const Words starts = 0x50405242 - (lane_numbers() & 1) * 0x04040404 + j * 0x08080808;
    const auto outer_bits = as<Words>(_mm512_multishift_epi64_epi8(raw(starts), transposed));
    constexpr int kSecondWhereThirdElseFirst = 0xD8;
    const __m512i index = _mm512_ternarylogic_epi32(
        raw(outer_bits), raw(nibbles), _mm512_set1_epi8(0x0F), kSecondWhereThirdElseFirst);
    return as<Bytes>(_mm512_permutexvar_epi8(index, load<__m512i>(&kEighths)));
  }
};

}  // namespace thrud::cpu::avx512_vbmi

#include "cpu/vector/attend.h"

THRUD_END_TARGET

namespace thrud::cpu::avx512_vbmi {
namespace {

void attend(const AttentionProblem& problem, const Piece& piece, const Partials& partials,
            void* scratch) {
  switch (problem.cache.format) {
    case Format::kFp6:
      return attend_with<PackedCodec<Format::kFp6>>(problem, piece, partials, scratch);
    case Format::kK6v4:
      return attend_with<PackedCodec<Format::kK6v4>>(problem, piece, partials, scratch);
    case Format::kInt4:
      return attend_with<PackedCodec<Format::kInt4>>(problem, piece, partials, scratch);
    default:
      return avx512_kernels().attend(problem, piece, partials, scratch);
  }
}

}  // namespace
}  // namespace thrud::cpu::avx512_vbmi

const thrud::cpu::Kernels& thrud::cpu::avx512_vbmi_kernels() {
  static const Kernels kernels = [] {
    Kernels shared = avx512_kernels();
    shared.attend = avx512_vbmi::attend;
    return shared;
  }();
  return kernels;
}

#endif

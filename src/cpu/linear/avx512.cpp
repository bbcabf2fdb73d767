// AVX-512. portable.cpp says what each operation does.
#include "cpu/linear/kernels.h"

#ifdef __x86_64__

#include "cpu/intrinsics.h"

THRUD_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")

#define THRUD_SET linear_avx512
#define THRUD_VECTOR_BYTES 64
#include "cpu/vector/types.h"

namespace thrud::cpu::linear_avx512 {

using HalfWidth = uint16_t __attribute__((vector_size(THRUD_VECTOR_BYTES / 2)));

struct Isa {
  using Operand = Floats;
  static constexpr int kOperandBytes = 4;
  static constexpr int kXRows = 4;

  static Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }

  static Words widen_halves(const uint8_t* from) {
    return as<Words>(_mm512_cvtepu16_epi32(load<__m256i>(from)));
  }

  static HalfWidth widen_signed_bytes(const uint8_t* from) {
    return as<HalfWidth>(_mm256_cvtepi8_epi16(load<__m128i>(from)));
  }

  static Ints widen_int8(const uint8_t* from) {
    return as<Ints>(_mm512_cvtepi8_epi32(load<__m128i>(from)));
  }

  static Floats widen_fp16(HalfWidth codes) { return _mm512_cvtph_ps(as<__m256i>(codes)); }
};

}  // namespace thrud::cpu::linear_avx512

#include "cpu/linear/float_kernel.h"

THRUD_END_TARGET

const thrud::cpu::LinearKernel& thrud::cpu::avx512_linear() { return linear_avx512::kKernel; }

#endif

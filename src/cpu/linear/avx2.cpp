// AVX2 with FMA and F16C. portable.cpp says what each operation does.
#include "cpu/linear/kernels.h"

#ifdef __x86_64__

#include "cpu/intrinsics.h"

THRUD_BEGIN_TARGET("avx2,fma,f16c")

#define THRUD_SET linear_avx2
#define THRUD_VECTOR_BYTES 32
#include "cpu/vector/types.h"

namespace thrud::cpu::linear_avx2 {

using HalfWidth = uint16_t __attribute__((vector_size(THRUD_VECTOR_BYTES / 2)));

struct Isa {
  using Operand = Floats;
  static constexpr int kOperandBytes = 4;
  static constexpr int kXRows = 3;

  static Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

  static Words widen_halves(const uint8_t* from) {
    return as<Words>(_mm256_cvtepu16_epi32(load<__m128i>(from)));
  }

  static HalfWidth widen_signed_bytes(const uint8_t* from) {
    return as<HalfWidth>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(from))));
  }

  static Ints widen_int8(const uint8_t* from) {
    return as<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
  }

  static Floats widen_fp16(HalfWidth codes) { return _mm256_cvtph_ps(as<__m128i>(codes)); }
};

}  // namespace thrud::cpu::linear_avx2

#include "cpu/linear/float_kernel.h"

THRUD_END_TARGET

const thrud::cpu::LinearKernel& thrud::cpu::avx2_linear() { return linear_avx2::kKernel; }

#endif

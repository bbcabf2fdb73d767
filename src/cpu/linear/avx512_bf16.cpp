// The kernels with bf16 operands: AVX-512's dot products, which do twice the work of a float32
// multiply-add, and AMX. Both take subnormal numbers as zero.
#include "cpu/linear/kernels.h"

#ifdef __x86_64__

#include "cpu/intrinsics.h"

THRUD_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,amx-tile,amx-bf16")

#define THRUD_SET linear_avx512_bf16
#define THRUD_VECTOR_BYTES 64
#include "cpu/vector/types.h"

namespace thrud::cpu::linear_avx512_bf16 {

struct Isa {
  using Operand = Halves;
  static constexpr int kOperandBytes = 2;
  static constexpr int kXRows = 4;

  static Floats multiply_add(Halves a, Halves b, Floats sum) {
    return _mm512_dpbf16_ps(sum, as<__m512bh>(a), as<__m512bh>(b));
  }
};

}  // namespace thrud::cpu::linear_avx512_bf16

#include "cpu/linear/amx.h"

namespace thrud::cpu::linear_avx512_bf16 {
namespace {

struct PlainCodec {
  static constexpr int kBits = 16;
  static constexpr float kFactor = 1;

  static THRUD_INLINE Halves decode(const uint8_t* from, const uint8_t* /*scales*/, int /*k*/) {
    return load<Halves>(from);
  }
};

struct Fp8Codec {
  static constexpr int kBits = 8;
  static constexpr float kFactor = 1;

  // A normal code needs only a new exponent bias. The eight subnormals are looked up.
  static THRUD_INLINE Halves decode(const uint8_t* from, const uint8_t* /*scales*/, int /*k*/) {
    constexpr Halves kSubnormals{0, 0x3B00, 0x3B80, 0x3BC0, 0x3C00, 0x3C20, 0x3C40, 0x3C60};
    const auto codes = as<Halves>(_mm512_cvtepi8_epi16(load<__m256i>(from)));
    const Halves magnitudes = codes & 0x7F;
    const __m512i bits = _mm512_mask_permutexvar_epi16(
        as<__m512i>((magnitudes << 4) + (120 << 7)),
        _mm512_testn_epi16_mask(as<__m512i>(codes), _mm512_set1_epi16(0x78)), as<__m512i>(codes),
        as<__m512i>(kSubnormals));
    return as<Halves>(bits) | (codes & 0x8000);
  }
};

struct Int8Codec {
  static constexpr int kBits = 8;
  static constexpr float kFactor = 1;

  static THRUD_INLINE Floats floats(const uint8_t* codes) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load<__m128i>(codes)));
  }

  static THRUD_INLINE Halves decode(const uint8_t* from, const uint8_t* /*scales*/, int /*k*/) {
    return as<Halves>(_mm512_cvtne2ps_pbh(floats(from + kLanes), floats(from)));
  }
};

template <class Body>
void with_codec(WeightFormat format, const Body& body) {
  if (format == WeightFormat::kFp8) return body(Fp8Codec{});
  if (format == WeightFormat::kInt8) return body(Int8Codec{});
  body(PlainCodec{});
}

void multiply(const LinearProblem& problem, Rows x, int first_row, int end_row) {
  with_codec(problem.weight.format,
             [&]<class Codec>(Codec) { multiply_with<Codec>(problem, x, first_row, end_row); });
}

void multiply_on_amx(const LinearProblem& problem, Rows x, int first_row, int end_row) {
  with_codec(problem.weight.format, [&]<class Codec>(Codec) {
    amx::multiply_with<Codec>(problem, x, first_row, end_row);
  });
}

constexpr LinearKernel kKernel{Isa::kOperandBytes, 1, prepare_with<PlainCodec>, multiply};
constexpr LinearKernel kAmxKernel{Isa::kOperandBytes, amx::kTileRows, amx::prepare_row,
                                  multiply_on_amx};

}  // namespace
}  // namespace thrud::cpu::linear_avx512_bf16

THRUD_END_TARGET

const thrud::cpu::LinearKernel& thrud::cpu::avx512_bf16_linear() {
  return linear_avx512_bf16::kKernel;
}

const thrud::cpu::LinearKernel& thrud::cpu::amx_linear() { return linear_avx512_bf16::kAmxKernel; }

#endif

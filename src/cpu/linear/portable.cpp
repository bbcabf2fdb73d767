// Any processor: the compiler's own vectors. This Isa also defines what the others must do.
#include "cpu/linear/kernels.h"

#define THRUD_SET linear_portable
#define THRUD_VECTOR_BYTES 16
#include "cpu/vector/types.h"

namespace thrud::cpu::linear_portable {

// 16 bits for each lane.
using HalfWidth = uint16_t __attribute__((vector_size(THRUD_VECTOR_BYTES / 2)));
using SignedBytes = int8_t __attribute__((vector_size(kLanes)));

struct Isa {
  using Operand = Floats;
  static constexpr int kOperandBytes = 4;
  static constexpr int kXRows = 3;  // Whose sums with a panel fit the registers.

  static Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

  static Words widen_halves(const uint8_t* from) {
    return __builtin_convertvector(load<HalfWidth>(from), Words);
  }

  static HalfWidth widen_signed_bytes(const uint8_t* from) {
    return __builtin_convertvector(load<SignedBytes>(from), HalfWidth);
  }

  static Ints widen_int8(const uint8_t* from) {
    return __builtin_convertvector(load<SignedBytes>(from), Ints);
  }

  static Floats widen_fp16(HalfWidth codes) {
    return Floats{decode_fp16(codes[0]), decode_fp16(codes[1]), decode_fp16(codes[2]),
                  decode_fp16(codes[3])};
  }
};

}  // namespace thrud::cpu::linear_portable

#include "cpu/linear/float_kernel.h"

const thrud::cpu::LinearKernel& thrud::cpu::portable_linear() { return linear_portable::kKernel; }

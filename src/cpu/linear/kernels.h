// What is compiled once for each instruction set, in the way that cpu/kernels.h describes.
#pragma once

#include "cpu/kernels.h"
#include "cpu/linear/linear.h"

namespace thrud::cpu {

inline constexpr int kLinearXRows = 64;  // Rows of x for each pass over the weight.
inline constexpr int kPanelRows = 4;     // Rows of the weight that are multiplied together.
inline constexpr int kDirectXRows = 2;   // For these, the weight goes straight into registers.

// x is made ready once: in the kernel's operand type, with rows padded by zeros to whole lines.
// For a gated problem, multiply() stops before the gate, and writes both halves in float32.
struct LinearKernel {
  int operand_bytes;
  int row_multiple;  // The prepared x has room for a multiple of this many rows.
  void (*prepare_row)(const LinearProblem& problem, int row, WrittenRows prepared);
  void (*multiply)(const LinearProblem& problem, Rows prepared_x, int first_row, int end_row);
};

const LinearKernel& portable_linear();
const LinearKernel& avx2_linear();  // x86-64 only, as are the next three.
const LinearKernel& avx512_linear();
const LinearKernel& avx512_bf16_linear();  // For bf16 x, and a weight with no block scales.
const LinearKernel& amx_linear();          // For the same.

}  // namespace thrud::cpu

// What is compiled once for each instruction set.
//
// Each file of sets/ switches its target on, defines a struct Isa in a namespace of its own and
// includes vector/, the one algorithm, into that namespace. It includes this header first, so that
// shared inline functions stay baseline code: the linker may keep any one copy of them.
#pragma once

#include <cmath>
#include <cstddef>
#include <functional>
#include <limits>
#include <new>
#include <type_traits>
#include <utility>

#include "core/decode.h"
#include "core/merge.h"
#include "core/packed.h"
#include "core/rotation.h"
#include "core/schedule.h"
#include "cpu/cpu.h"

#define THRUD_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define THRUD_BEGIN_TARGET(features) \
  THRUD_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define THRUD_END_TARGET THRUD_PRAGMA(clang attribute pop)
#else
#define THRUD_BEGIN_TARGET(features) \
  THRUD_PRAGMA(GCC push_options) THRUD_PRAGMA(GCC target(features))
#define THRUD_END_TARGET THRUD_PRAGMA(GCC pop_options)
#endif

// For loops over registers, and for functions whose arrays of vectors must not reach memory.
#define THRUD_UNROLL THRUD_PRAGMA(GCC unroll 16)
#define THRUD_INLINE __attribute__((always_inline)) inline

namespace thrud::cpu {

inline constexpr int kCacheLineBytes = 64;

// The query rows that share one unpacking of K and V.
inline constexpr int kRowTile = 96;

// A row's softmax over some of its keys: the denominator is sum * exp(top + shift).
struct Denominator {
  float top;
  float sum;
  float shift;  // What all the row's logits have in common. Kept apart, it costs them no precision.
};

// What the pieces of a split item leave to be merged.
struct Partials {
  float* numerators;  // [rows, value_dim].
  Denominator* denominators;
};

struct Kernels {
  int64_t scratch_bytes;  // Of one thread; whole cache lines.

  // Writes the output of a piece that is a whole item, and the partials of any other.
  void (*attend)(const AttentionProblem& problem, const Piece& piece, const Partials& partials,
                 void* scratch);
  void (*merge_pieces)(const AttentionProblem& problem, const Piece& first,
                       const Partials& partials);
  void (*append_row)(const SlotProblem& problem, int token, int head);
  void (*expand_row)(const ExpandProblem& problem, const RowSource& source, int token, int head);
  uint32_t (*read_lines)(const uint8_t* data, int64_t lines);
};

const Kernels& portable_kernels();
const Kernels& avx2_kernels();         // x86-64 only.
const Kernels& avx512_kernels();       // x86-64 only.
const Kernels& avx512_vbmi_kernels();  // x86-64 only.
const Kernels& neon_kernels();         // aarch64 only.

const Kernels& kernels_for(InstructionSet set);

// Waking threads costs about as much as handling this many rows of q, k or v.
inline constexpr int kRowsWorthThreads = 64;

}  // namespace thrud::cpu

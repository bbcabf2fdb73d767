// Tells the GPU's assembler which code a call usually runs, so that it moves the rest aside.
//
// A short call runs most instructions once, and each jump over unused code waits for the
// instruction cache. The assembler never hears of __builtin_expect. Marks change no result, and do
// nothing unless a file asks for them with THRUD_MARKS_PATHS: see docs/kernels.md.
#pragma once

#include "core/portable.h"

namespace thrud {

// On Hopper and Ampere, where they were found to pay and to cause no spills.
#if defined(THRUD_MARKS_PATHS) && defined(__CUDA_ARCH__) && __CUDACC_VER_MAJOR__ >= 13 && \
    (defined(__CUDA_ARCH_FEAT_SM90_ALL) || __CUDA_ARCH__ < 890)
#define THRUD_PATH_HINT(...) asm volatile(__VA_ARGS__)
#else
#define THRUD_PATH_HINT(...)
#endif

// How often code runs. A mark holds until the next one, but a loop in rare code needs its own.
enum class Path { kRare = 1, kUsual = 1'000, kMainLoop = 16'000 };

template <Path kPath>
THRUD_SHARED void mark() {
  THRUD_PATH_HINT(".pragma \"frequency %0\";" ::"n"(static_cast<int>(kPath)));
}

// For a loop whose condition is a vote, and so stays at its top.
template <Path kPath>
THRUD_SHARED bool marked(bool condition) {
  mark<kPath>();
  return condition;
}

// if (condition) body(), in code that is on kPath.
template <Path kPath = Path::kUsual, class Body>
THRUD_SHARED void rarely_if(bool condition, const Body& body) {
  if (condition) {
    mark<Path::kRare>();
    body();
  }
  mark<kPath>();
}

// The same with an else. Marks need the compiler to keep the two apart, so it must test twice.
template <Path kPath = Path::kUsual, class Body, class Otherwise>
THRUD_SHARED void rarely_if(bool condition, const Body& body, const Otherwise& otherwise) {
  int again = condition ? 1 : 0;  // NOLINT(misc-const-correctness)
  THRUD_PATH_HINT("" : "+r"(again));
  rarely_if<kPath>(condition, body);
  if (again == 0) otherwise();
}

#undef THRUD_PATH_HINT

}  // namespace thrud

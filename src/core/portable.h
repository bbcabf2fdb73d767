// What lets one function compile for the host and for the device.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define THRUD_SHARED __host__ __device__ __forceinline__
#else
#define THRUD_SHARED inline
#endif

// For loops off the hot path, where unrolling would only crowd the GPU's instruction cache.
#ifdef __CUDA_ARCH__
#define THRUD_KEEP_LOOP _Pragma("unroll 1")
#else
#define THRUD_KEEP_LOOP
#endif

namespace thrud {

// By value, unlike std::min and std::max, so that device code can pass host constants.
template <class T>
THRUD_SHARED constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
THRUD_SHARED constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
THRUD_SHARED constexpr T clamped(T x, T low, T high) {
  return lesser(greater(x, low), high);
}

template <class T>
THRUD_SHARED constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class To, class From>
THRUD_SHARED To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// For arrays that a kernel may read before its predecessor has finished writing them: on the device
// this bypasses L1, so that no stale line is left for a later read to find.
template <class T>
THRUD_SHARED T load_fresh(const T* address) {
#ifdef __CUDA_ARCH__
  return __ldcg(address);
#else
  return *address;
#endif
}

THRUD_SHARED int count_ones(uint64_t x) {
#ifdef __CUDA_ARCH__
  return __popcll(x);
#else
  return __builtin_popcountll(x);
#endif
}

}  // namespace thrud

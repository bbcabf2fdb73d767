// What lets one function compile for the host and for the device.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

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

// a / b, for a >= 0 and b > 0. Planning on the GPU is a chain of these, and it has no instruction for
// them. Below 2^20 a float quotient is exact, in a third of the time.
template <class T>
THRUD_SHARED T divide(T a, T b) {
#ifdef __CUDA_ARCH__
  if (__builtin_expect(a < 1 << 20, 1) != 0) {
    float inverse = 0;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(static_cast<float>(b)));
    return static_cast<int>((static_cast<float>(static_cast<int>(a)) + 0.5F) * inverse);
  }
  using Unsigned = std::make_unsigned_t<T>;
  return static_cast<T>(static_cast<Unsigned>(a) / static_cast<Unsigned>(b));
#else
  return a / b;
#endif
}

template <class T>
THRUD_SHARED T divide_up(T a, T b) {
  return divide<T>(a + b - 1, b);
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

// a / b to within two units in the last place, for b from 2^-126 to 2^126.
THRUD_SHARED float quick_quotient(float a, float b) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
  return a * b;
#else
  return a / b;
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

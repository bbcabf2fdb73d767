// What lets one function compile for the host and for the device.
#pragma once

#include <cstdint>
#include <cstring>

// A rarely used function is outlined, or each kernel would compile many copies of it.
#ifdef __CUDACC__
#define THRUD_SHARED __host__ __device__ __forceinline__
#define THRUD_SHARED_OUTLINED inline __host__ __device__ __noinline__
#else
#define THRUD_SHARED inline
#define THRUD_SHARED_OUTLINED inline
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

// A positive int that divides numbers from 0 to 2^31 - 1 by a multiplication. A GPU has no
// instruction for division, and takes twenty.
class Divisor {
 public:
  Divisor() = default;

  // NOLINTNEXTLINE(google-explicit-constructor): it stands in for an int.
  constexpr Divisor(int value) : value_(value) {
    while (int64_t{1} << shift_ < value) ++shift_;
    multiplier_ = static_cast<uint32_t>(ceil_div<uint64_t>(uint64_t{1} << (31 + shift_), value));
  }

  // NOLINTNEXTLINE(google-explicit-constructor)
  THRUD_SHARED constexpr operator int() const { return value_; }

  THRUD_SHARED friend constexpr int operator/(int x, const Divisor& by) {
    const uint64_t product = uint64_t{static_cast<uint32_t>(x) << 1} * by.multiplier_;
    return static_cast<int>(static_cast<uint32_t>(product >> 32) >> by.shift_);
  }

 private:
  int32_t value_ = 0;
  uint32_t multiplier_ = 0;
  int32_t shift_ = 0;
};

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

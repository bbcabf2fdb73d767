// Functions of a vector's lanes.
#pragma once

#include "cpu/vector/types.h"

namespace thrud::cpu::THRUD_SET {

inline constexpr uint32_t kSignBit = 0x80000000;

// Each gives b if either is NaN.
template <class Vector>
THRUD_INLINE Vector larger(Vector a, Vector b) {
  return a > b ? a : b;
}

template <class Vector>
THRUD_INLINE Vector smaller(Vector a, Vector b) {
  return a < b ? a : b;
}

// Magnitudes order as their bits do, with NaN above them all.
THRUD_INLINE Ints magnitude_bits(Floats x) { return as<Ints>(as<Words>(x) & ~kSignBit); }

template <int kDistance, class Vector, int... kLane>
THRUD_INLINE Vector swap_lanes(Vector x, std::integer_sequence<int, kLane...> /*lanes*/) {
  return Vector{x[kLane ^ kDistance]...};
}

// Lane i takes the value of lane i ^ kDistance.
template <int kDistance, class Vector>
THRUD_INLINE Vector swap_lanes(Vector x) {
  return swap_lanes<kDistance>(x, std::make_integer_sequence<int, kLanes>{});
}

// The largest lane, in every lane.
template <int kDistance = kLanes / 2, class Vector>
THRUD_INLINE Vector largest_lane(Vector x) {
  x = larger(x, swap_lanes<kDistance>(x));
  if constexpr (kDistance > 1) x = largest_lane<kDistance / 2>(x);
  return x;
}

template <int kDistance = kLanes / 2>
THRUD_INLINE float sum_of_lanes(Floats x) {
  x += swap_lanes<kDistance>(x);
  if constexpr (kDistance > 1) return sum_of_lanes<kDistance / 2>(x);
  return x[0];
}

// 2^x for x from -1/2 to 1/2.
THRUD_INLINE Floats two_to_the_fraction(Floats x) {
  Floats y = splat(9.5828528e-3F);
  y = Isa::multiply_add(y, x, splat(5.5906426e-2F));
  y = Isa::multiply_add(y, x, splat(2.4024099e-1F));
  y = Isa::multiply_add(y, x, splat(6.9312419e-1F));
  return Isa::multiply_add(y, x, splat(1.0F));
}

// e^x for x under 88, to a few parts in a million. Exactly 1 at 0, and 0 below -88. Keeps a NaN.
template <class Set = Isa>
THRUD_INLINE Floats exponential(Floats x) {
  if constexpr (requires { Set::split_whole(x); }) {
    const auto [whole, fraction] = Set::split_whole(x * kLog2E).at;
    return Set::times_two_to_the(two_to_the_fraction(fraction), whole);
  } else {
    constexpr float kBiasedUnitSteps = 0x1.8p23F + 127;  // Leaves an exponent in the low bits.
    const Floats power = larger(splat(-127.0F), x * kLog2E);
    const Floats whole = power + kBiasedUnitSteps;
    const Floats fraction = power - (whole - kBiasedUnitSteps);
    return two_to_the_fraction(fraction) * as<Floats>(as<Words>(whole) << 23);
  }
}

THRUD_INLINE Floats hyperbolic_tangent(Floats x) {
  const auto magnitude = as<Floats>(magnitude_bits(x));
  const Floats decay = exponential(-2.0F * magnitude);
  const Floats far = (1.0F - decay) / (1.0F + decay);

  // Near 0 that difference cancels, and the Taylor series takes over.
  const Floats square = x * x;
  Floats series = splat(62.0F / 2835);
  series = Isa::multiply_add(series, square, splat(-17.0F / 315));
  series = Isa::multiply_add(series, square, splat(2.0F / 15));
  series = Isa::multiply_add(series, square, splat(-1.0F / 3));
  series = Isa::multiply_add(series, square, splat(1.0F));
  return magnitude < 0.4F ? x * series : as<Floats>(as<Words>(far) | (as<Words>(x) & kSignBit));
}

}  // namespace thrud::cpu::THRUD_SET

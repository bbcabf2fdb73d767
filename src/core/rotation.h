// The rotation of packed keys: R x = H (signs * x) / sqrt(d), with H the Sylvester Hadamard matrix.
#pragma once

#include <cmath>

#include "core/portable.h"

namespace thrud {

// Bit c is set if channel 64 * word + c changes sign. Part of every packed format's bytes.
THRUD_SHARED constexpr uint64_t rotation_signs(int word) {
  const uint64_t early = word % 2 == 0 ? 0x64CD9478E43170F1 : 0x16FD9A40BFC52B9E;
  const uint64_t late = word % 2 == 0 ? 0xA3D15C2E8B47F069 : 0x5E82C7B139AD460B;
  return word < 2 ? early : late;
}

THRUD_SHARED constexpr bool rotation_flips(int channel) {
  return (rotation_signs(channel / 64) >> (channel % 64) & 1) != 0;
}

// x = H x, not normalised.
template <class Real>
THRUD_SHARED void hadamard(Real* x, int size) {
  for (int half = 1; half < size; half *= 2) {
    for (int pair = 0; pair < size / 2; ++pair) {
      const int i = pair + (pair & -half);
      const Real a = x[i];
      const Real b = x[i + half];
      x[i] = a + b;
      x[i + half] = a - b;
    }
  }
}

// x = R^-1 x.
template <class Real>
THRUD_SHARED void unrotate(Real* x, int size) {
  hadamard(x, size);
  const Real norm = 1 / std::sqrt(static_cast<Real>(size));
  for (int c = 0; c < size; ++c) x[c] *= rotation_flips(c) ? -norm : norm;
}

}  // namespace thrud

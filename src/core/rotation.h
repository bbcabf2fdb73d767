// The rotation of packed keys: R x = H (signs * x) / sqrt(d), with H the Sylvester Hadamard matrix.
// A row whose width is no power of two is two blocks, each rotated alone: 96 = 64 + 32.
#pragma once

#include <cmath>

#include "core/head.h"

namespace thrud {

// Bit c is set if channel 64 * word + c changes sign. Part of every packed format's bytes.
template <int kDim = kMaxHeadDim>
THRUD_SHARED constexpr uint64_t rotation_signs(int word) {
  if constexpr (kDim > 256) {
    const uint64_t early = word % 2 == 0 ? 0xA9E6431FC85B72D4 : 0x3B70D5A6E2198FC3;
    const uint64_t late = word % 2 == 0 ? 0xC42F6B938D17E05A : 0x798A1EC5F3642DB0;
    if (word >= 4) return word < 6 ? early : late;
  }
  const uint64_t early = word % 2 == 0 ? 0x64CD9478E43170F1 : 0x16FD9A40BFC52B9E;
  const uint64_t late = word % 2 == 0 ? 0xA3D15C2E8B47F069 : 0x5E82C7B139AD460B;
  return word < 2 ? early : late;
}

// The width of the block that holds `channel`, in a stored row of `dim` channels.
THRUD_SHARED constexpr int rotation_block(int dim, int channel) {
  if (dim % 3 != 0) return dim;
  return channel < dim / 3 * 2 ? dim / 3 * 2 : dim / 3;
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
THRUD_SHARED void unrotate(Real* x, int dim) {
  for (int first = 0; first < dim; first += rotation_block(dim, first)) {
    const int size = rotation_block(dim, first);
    hadamard(x + first, size);
    const Real norm = 1 / std::sqrt(static_cast<Real>(size));
    for (int c = first; c < first + size; ++c) x[c] *= rotation_flips(c) ? -norm : norm;
  }
}

}  // namespace thrud

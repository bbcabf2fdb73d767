// One row of q, k, v or the output, in floats.
#pragma once

#include "cpu/vector/math.h"

namespace thrud::cpu::THRUD_SET {

struct Row {
  alignas(kCacheLineBytes) float at[kMaxHeadDim];
  int size;

  explicit Row(int channels) : size(channels) {}  // NOLINT(*-member-init): filled by its user.

  Row(const Tensor& tensor, int token, int head) : Row(tensor.dim) {
    const uint8_t* from = tensor.row(token, head);
    with_constant(tensor.dtype, [&](Dtype dtype) {
      for (int c = 0; c < tensor.dim; ++c) at[c] = load_element(from, dtype, c);
    });
  }

  void write(uint8_t* to, Dtype type) const {
    with_constant(type, [&, channels = size](Dtype dtype) {
      for (int c = 0; c < channels; ++c) store_element(to, dtype, c, at[c]);
    });
  }

  [[nodiscard]] Floats vector(int channel) const { return load<Floats>(at + channel); }

  void scale(float factor) {
    for (int c = 0; c < size; c += kLanes) store(at + c, vector(c) * factor);
  }

  // x = R x, as core/rotation.h defines it.
  void rotate() {
    apply_signs();
    apply_hadamard();
  }

  void unrotate() {
    apply_hadamard();
    apply_signs();
  }

 private:
  // x = signs * x / sqrt(d).
  void apply_signs() {
    const Floats norm = splat(1 / std::sqrt(static_cast<float>(size)));
    for (int c = 0; c < size; c += kLanes) {
      store(at + c, vector(c) * select(rotation_signs(c / 64) >> (c % 64), -norm, norm));
    }
  }

  void apply_hadamard() {
    for (int c = 0; c < size; c += kLanes) store(at + c, hadamard_of_lanes(vector(c)));
    for (int half = kLanes; half < size; half *= 2) {
      for (int pair = 0; pair < size / 2; pair += kLanes) {
        const int c = pair + (pair & -half);
        const Floats a = vector(c);
        const Floats b = vector(c + half);
        store(at + c, a + b);
        store(at + c + half, a - b);
      }
    }
  }

  // The compiler vectorises a loop once it knows the type.
  template <class Loop>
  THRUD_INLINE static void with_constant(Dtype dtype, Loop loop) {
    if (dtype == Dtype::kBf16) return loop(Dtype::kBf16);
    return dtype == Dtype::kFp16 ? loop(Dtype::kFp16) : loop(Dtype::kFp32);
  }

  template <int kDistance = 1>
  THRUD_INLINE static Floats hadamard_of_lanes(Floats x) {
    const Words flips = (lane_numbers() & kDistance) * (kSignBit / kDistance);
    x = as<Floats>(as<Words>(x) ^ flips) + swap_lanes<kDistance>(x);
    if constexpr (2 * kDistance < kLanes) x = hadamard_of_lanes<2 * kDistance>(x);
    return x;
  }
};

}  // namespace thrud::cpu::THRUD_SET

// One row of q, k, v or the output, in floats.
#pragma once

#include "cpu/vector/math.h"

namespace thrud::cpu::THRUD_SET {

inline Floats less(Floats a, Floats b) { return a - b; }
inline Floats times(Floats a, Floats b) { return a * b; }
inline Floats over(Floats a, Floats b) { return a / b; }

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

  // Drops the channels past `channels`, or adds zeros up to it.
  void resize(int channels) {
    for (int c = size; c < channels; c += kLanes) store(at + c, Floats{});
    size = channels;
  }

  void scale(float factor) {
    for (int c = 0; c < size; c += kLanes) store(at + c, vector(c) * factor);
  }

  // Combines each channel with its number in a calibration's array, [heads, size] or null.
  template <Floats (*kOperation)(Floats, Floats)>
  void combine(const float* numbers, int head) {
    if (numbers == nullptr) return;
    numbers += int64_t{head} * size;
    for (int c = 0; c < size; c += kLanes) {
      store(at + c, kOperation(vector(c), load<Floats>(numbers + c)));
    }
  }

  // x = R x, as core/rotation.h defines it.
  void rotate() {
    for (int first = 0; first < size; first += rotation_block(size, first)) {
      apply_signs(first, rotation_block(size, first));
      apply_hadamard(at + first, rotation_block(size, first));
    }
  }

  void unrotate() {
    for (int first = 0; first < size; first += rotation_block(size, first)) {
      apply_hadamard(at + first, rotation_block(size, first));
      apply_signs(first, rotation_block(size, first));
    }
  }

 private:
  // x = signs * x / sqrt(width), for one block.
  void apply_signs(int first, int width) {
    const Floats norm = splat(1 / std::sqrt(static_cast<float>(width)));
    for (int c = first; c < first + width; c += kLanes) {
      store(at + c, vector(c) * select(rotation_signs(c / 64) >> (c % 64), -norm, norm));
    }
  }

  static void apply_hadamard(float* x, int width) {
    for (int c = 0; c < width; c += kLanes) store(x + c, hadamard_of_lanes(load<Floats>(x + c)));
    for (int half = kLanes; half < width; half *= 2) {
      for (int pair = 0; pair < width / 2; pair += kLanes) {
        const int c = pair + (pair & -half);
        const auto a = load<Floats>(x + c);
        const auto b = load<Floats>(x + c + half);
        store(x + c, a + b);
        store(x + c + half, a - b);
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

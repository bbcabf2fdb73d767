// The compiler's vector types, as wide as the instruction set's registers.
#pragma once

namespace thrud::cpu::THRUD_SET {

using Floats = float __attribute__((vector_size(THRUD_VECTOR_BYTES)));
using Ints = int32_t __attribute__((vector_size(THRUD_VECTOR_BYTES)));
using Words = uint32_t __attribute__((vector_size(THRUD_VECTOR_BYTES)));
using Shorts = int16_t __attribute__((vector_size(THRUD_VECTOR_BYTES)));
using Halves = uint16_t __attribute__((vector_size(THRUD_VECTOR_BYTES)));
using Bytes = int8_t __attribute__((vector_size(THRUD_VECTOR_BYTES)));

inline constexpr int kVectorBytes = THRUD_VECTOR_BYTES;
inline constexpr int kLanes = kVectorBytes / 4;

template <class Vector, int kCount>
struct Several {
  Vector at[kCount];
};

template <class To, class From>
THRUD_INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class Vector>
THRUD_INLINE Vector load(const void* from) {
  Vector x;
  memcpy(&x, from, sizeof x);
  return x;
}

template <class Vector>
THRUD_INLINE void store(void* to, Vector x) {
  memcpy(to, &x, sizeof x);
}

THRUD_INLINE Floats splat(float x) { return x - Floats{}; }

THRUD_INLINE Words lane_numbers() {
  constexpr uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Words>(kNumbers);
}

// Lane i is `set` where bit i of `bits` is, and `clear` elsewhere.
THRUD_INLINE Floats select(uint64_t bits, Floats set, Floats clear) {
  const Words lane_bits = (Words{} + 1) << lane_numbers();
  return (lane_bits & static_cast<uint32_t>(bits)) == 0 ? clear : set;
}

// In a byte of e2m3's chunk 2, the bit of code j and the bit of code j + 2, in turns.
THRUD_INLINE Words bits_of_codes(Words j) { return (Words{} + 0x20802080) >> j; }

// Eight times the magnitude of each e2m3 code, by its top four bits, for a lowest bit of 0 and 1.
inline constexpr int8_t kE2m3Eighths[2][16] = {
    {0, 2, 4, 6, 8, 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56},
    {1, 3, 5, 7, 9, 11, 13, 15, 18, 22, 26, 30, 36, 44, 52, 60}};

}  // namespace thrud::cpu::THRUD_SET

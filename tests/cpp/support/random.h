// Seeded numbers that are the same with every standard library.
#pragma once

#include <cmath>
#include <cstdint>
#include <initializer_list>

namespace thrud_test {

// Numbers that follow from `key` and `index` alone, so that they can be drawn in any order.
inline uint64_t hash(uint64_t key, uint64_t index) {
  uint64_t x = key + (index + 1) * 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// Nearly normal, with deviation 1 and nothing past 3.5: the sum of four uniform numbers.
inline float noise(uint64_t key, uint64_t index) {
  const uint64_t x = hash(key, index);
  const uint64_t sum = (x & 0xFFFF) + (x >> 16 & 0xFFFF) + (x >> 32 & 0xFFFF) + (x >> 48);
  return (static_cast<float>(static_cast<int>(sum)) - 131070.0F) / 37837.0F;
}

class Random {
 public:
  explicit Random(uint64_t seed) : key_(hash(0, seed)) {}

  uint64_t bits() { return hash(key_, drawn_++); }
  float normal() { return noise(key_, drawn_++); }
  bool one_in(int n) { return between(1, n) == 1; }

  // Both ends included.
  int between(int low, int high) { return low + static_cast<int>(bits() % (high - low + 1)); }

  // From 1 to `high`, with each order of magnitude as likely as the next.
  int size_up_to(int high) {
    return static_cast<int>(std::pow(high + 1.0, between(0, 9999) / 10000.0));
  }

  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[bits() % choices.size()];
  }

 private:
  uint64_t key_;
  uint64_t drawn_ = 0;
};

}  // namespace thrud_test

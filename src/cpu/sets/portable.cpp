// Any processor: the compiler's own vectors, which become SSE2 or NEON. This Isa also defines what
// the others must do. They may also speed up exponential(), as avx512.h does.
#include "cpu/kernels.h"

#define THRUD_SET portable
#define THRUD_VECTOR_BYTES 16
#include "cpu/vector/types.h"

namespace thrud::cpu::portable {

struct Isa {
  // The sums that a product keeps in registers.
  static constexpr int kProductRows = 4;
  static constexpr int kProductVectors = 2;

  // The cells that it takes in one turn of its loop.
  static constexpr int kProductCells = 1;

  // What products of small integers are made in: Floats, Ints that hold pairs of int16, or Bytes.
  using SmallIntegerCells = Floats;

  static Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }

  static bool any_greater(Floats a, Floats b) {
    const Ints greater = a > b;
    return (greater[0] | greater[1] | greater[2] | greater[3]) != 0;
  }

  // To nearest, ties to even, for magnitudes under 2^22.
  static Ints round(Floats x) {
    constexpr float kUnitSteps = 0x1.8p23F;
    return as<Ints>(as<Words>(x + kUnitSteps) - as<uint32_t>(kUnitSteps));
  }

  // The fp16 numbers in the low and in the high half of each lane.
  static Several<Floats, 2> split_fp16(Words pairs) {
    const auto widen = [](Words code) {
      const Ints magnitude = as<Ints>(code & 0x7FFF);
      const Ints normal = (magnitude << 13) + (112 << 23);
      const Ints subnormal = as<Ints>(__builtin_convertvector(magnitude, Floats) * 0x1p-24F);
      const Ints finite = magnitude < 0x400 ? subnormal : normal;
      const Ints bits = magnitude < 0x7C00 ? finite : normal | 0x7F800000;
      return as<Floats>(as<Words>(bits) | (code & 0x8000) << 16);
    };
    return {widen(pairs), widen(pairs >> 16)};
  }

  // Reads four words from each of kLanes rows. Vector i is word i of every row.
  static Several<Words, 4> load_columns(const uint8_t* rows, int64_t stride) {
    const auto a = load<Words>(rows);
    const auto b = load<Words>(rows + stride);
    const auto c = load<Words>(rows + 2 * stride);
    const auto d = load<Words>(rows + 3 * stride);
    const auto column = [&](int i) { return Words{a[i], b[i], c[i], d[i]}; };
    return {column(0), column(1), column(2), column(3)};
  }

  // The same, for rows with no gap between them.
  static Several<Words, 4> load_columns(const uint8_t* rows) { return load_columns(rows, 16); }

  // Lane i is 16-bit word i % 8 of a 16-byte row, under the same word of the next row.
  static Words load_row_pair(const uint8_t* rows) {
    Halves pairs{};
    for (int lane = 0; lane < kLanes; ++lane) {
      pairs[2 * lane] = load<uint16_t>(rows + int64_t{2} * lane);
      pairs[2 * lane + 1] = load<uint16_t>(rows + 16 + int64_t{2} * lane);
    }
    return as<Words>(pairs);
  }

  // The low byte of every 16 bits, with its sign extended.
  static Shorts low_bytes(Bytes x) { return as<Shorts>(as<Halves>(x) << 8) >> 8; }

  // Eight times e2m3 codes j and j + 2 of every 16-bit word (core/packed.h), in its two bytes. The
  // low four bits of each byte of `nibbles` are its code's, and `pairs` is the words of chunk 2.
  static Bytes decode_e2m3(Words nibbles, Words pairs, Words j) {
    using Codes = uint8_t __attribute__((vector_size(kVectorBytes)));
    const auto is_set = [&](int byte) {
      const Words kept = pairs >> (8 * byte) & 0x00FF00FF;
      const auto bit = as<Codes>(bits_of_codes(j));
      return as<Codes>((as<Codes>(kept | kept << 8) & bit) == bit);
    };
    const Codes code = as<Codes>((nibbles & 0x0F0F0F0F) << 1) - is_set(0);
    const auto at_least = [&](uint8_t floor) { return code > floor ? code : Codes{} + floor; };
    // The step between numbers doubles at code 16, and again at 24.
    const Codes magnitude = code + at_least(16) + at_least(24) + at_least(24) - 64;
    return as<Bytes>((magnitude ^ is_set(1)) - is_set(1));
  }
};

}  // namespace thrud::cpu::portable

#include "cpu/vector/table.h"

const thrud::cpu::Kernels& thrud::cpu::portable_kernels() { return portable::kKernels; }

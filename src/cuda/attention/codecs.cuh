// A codec knows how a format's block of 16 tokens is copied to shared memory, and how it becomes
// MMA operands in registers from there. Each has:
//
//   kType          what the MMA multiplies in
//   kUnit          what an operand must be multiplied by to give the stored number
//   copy           one warp copies a block's keys or values
//   fetch          reads a slice of a block, 16 channels for each fragment that it will make
//   widen          makes those fragments: tokens x channels, or transposed
//   pair_in_word   which pair of 16 channels each pair of a fragment's columns is; q must match
//   value_channel  which of 16 channels each row of a transposed fragment is
#pragma once

#include "core/decode.h"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"

namespace thrud::cuda {

using ptx::Fragment;
using ptx::SharedAddress;

inline constexpr int kGroupChannels = 64;
inline constexpr int kCopyBytes = 16;

template <int kSize>
struct Words {
  uint32_t x[kSize];
};

struct NaturalOrder {
  THRUD_DEVICE static constexpr int pair_in_word(int word) { return word; }
  THRUD_DEVICE static constexpr int value_channel(int row) { return row; }
};

// ldmatrix gives 8 x 8 quarters with the token halves adjacent. Values have tokens as columns.
template <bool kTransposed>
THRUD_DEVICE Fragment from_quarters(uint32_t early_low, uint32_t late_low, uint32_t early_high,
                                    uint32_t late_high) {
  if constexpr (kTransposed) return {{early_low, early_high, late_low, late_high}};
  return {{early_low, late_low, early_high, late_high}};
}

// Plain formats: tiles of 8 tokens x 128 bytes, whose 16-byte chunks are permuted so that ldmatrix
// meets no bank conflict. This is wgmma's 128-byte swizzle too.
template <int kRowBytes>
struct PlainRows {
  static constexpr bool kPacked = false;
  static constexpr int kChunks = kRowBytes / kCopyBytes;

  THRUD_DEVICE static int offset(int token, int chunk) {
    if constexpr (kChunks < 8) return token * kRowBytes + (chunk ^ (token >> 1 & 3)) * kCopyBytes;
    return (token & 8) * kRowBytes + (chunk & ~7) * 128 + (token & 7) * 128 +
           ((chunk ^ token) & 7) * kCopyBytes;
  }

  // The lane's row for an ldmatrix of chunks `chunk` and `chunk + 1`.
  THRUD_DEVICE static int matrix_row(int chunk) {
    return offset(ptx::lane_index() % kBlockTokens, chunk + ptx::lane_index() / kBlockTokens);
  }

  // For each of the slice's chunks, the early tokens and then the late ones.
  template <bool kTransposed, int kCount>
  THRUD_DEVICE static Words<2 * kCount> fetch_chunks(SharedAddress block, int slice) {
    constexpr int kAtOnce = lesser(kCount, 2);
    Words<2 * kCount> words;
#pragma unroll
    for (int i = 0; i < kCount; i += kAtOnce) {
      ptx::load_matrices<kTransposed, 2 * kAtOnce>(words.x + 2 * i,
                                                   block + matrix_row(slice * kCount + i));
    }
    return words;
  }

  THRUD_DEVICE static void copy(SharedAddress to, const uint8_t* from, const CacheSide& side,
                                Part /*part*/, uint64_t policy) {
    constexpr int kTokensAtOnce = ptx::kWarpSize / kChunks;
    const int token = ptx::lane_index() / kChunks;
    const int chunk = ptx::lane_index() % kChunks;
    from += token * side.token_stride + chunk * kCopyBytes;
#pragma unroll
    for (int done = 0; done < kBlockTokens; done += kTokensAtOnce) {
      ptx::copy_16_async(to + done / 8 * 8 * kRowBytes + offset(token + done % 8, chunk), from,
                         policy);
      from += kTokensAtOnce * side.token_stride;
    }
  }

  THRUD_DEVICE static void prefetch(const uint8_t* from, const CacheSide& side) {
    const int lane = ptx::lane_index();
    for (int at = lane / kBlockTokens * 128; at < kRowBytes; at += 256) {
      ptx::prefetch_line(from + lane % kBlockTokens * side.token_stride + at);
    }
  }

  // A weight of 0 does not hide a NaN, so values that nobody sees must go. A lane clears half a
  // row.
  THRUD_DEVICE static void clear_token(SharedAddress block) {
    const int lane = ptx::lane_index();
#pragma unroll 1
    for (int chunk = lane / kBlockTokens; chunk < kChunks; chunk += 2) {
      ptx::store_shared(block + offset(lane % kBlockTokens, chunk), uint4{});
    }
  }
};

template <Dtype kStored, int kDim>
struct SixteenBitCodec : PlainRows<2 * kDim>, NaturalOrder {
  static constexpr Dtype kType = kStored;
  static constexpr float kUnit = 1;
  static constexpr bool kSixteenBit = true;

  template <int kCount>
  using Stored = Words<4 * kCount>;

  template <bool kTransposed, int kCount>
  THRUD_DEVICE static Stored<kCount> fetch(SharedAddress block, int slice) {
    return PlainRows<2 * kDim>::template fetch_chunks<kTransposed, 2 * kCount>(block, slice);
  }

  template <bool kTransposed, int kCount>
  THRUD_DEVICE static void widen(Fragment (&a)[kCount], const Stored<kCount>& stored) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t* x = stored.x + 4 * i;
      a[i] = from_quarters<kTransposed>(x[0], x[1], x[2], x[3]);
    }
  }
};

template <int kDim>
struct Fp8Codec : PlainRows<kDim> {
  static constexpr Dtype kType = Dtype::kFp16;
  static constexpr float kUnit = ptx::kHasFp8Convert ? 1 : 256;
  static constexpr bool kSixteenBit = false;

  // ldmatrix moves pairs of bytes, so a lane gets channels 4c to 4c + 3 of a key, and channels 2g
  // and 2g + 1 of two values.
  THRUD_DEVICE static constexpr int pair_in_word(int word) { return word % 4 * 2 + word / 4; }
  THRUD_DEVICE static constexpr int value_channel(int row) { return row % 8 * 2 + row / 8; }

  // Bytes 0 and 1 of x, or 2 and 3 if kHigh. Transposed: bytes 0 and 2, or 1 and 3.
  template <bool kTransposed, bool kHigh>
  THRUD_DEVICE static uint32_t two(uint32_t x) {
    if constexpr (ptx::kHasFp8Convert) {
      if constexpr (kTransposed) x = __byte_perm(x, 0, 0x3120);
      return ptx::fp16_from_e4m3(static_cast<uint16_t>(kHigh ? x >> 16 : x));
    } else {
      // Moved down a bit, an e4m3 magnitude is the fp16 number value x 2^-8.
      const uint32_t tops =
          kTransposed ? x << (kHigh ? 0 : 8) : __byte_perm(x, 0, kHigh ? 0x3424 : 0x1404);
      return ptx::masked_or(tops >> 1, 0x3F803F80, tops & 0x80008000);
    }
  }

  template <int kCount>
  using Stored = Words<2 * kCount>;

  template <bool kTransposed, int kCount>
  THRUD_DEVICE static Stored<kCount> fetch(SharedAddress block, int slice) {
    return PlainRows<kDim>::template fetch_chunks<kTransposed, kCount>(block, slice);
  }

  template <bool kTransposed, int kCount>
  THRUD_DEVICE static void widen(Fragment (&a)[kCount], const Stored<kCount>& stored) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t* x = stored.x + 2 * i;
      a[i] =
          from_quarters<kTransposed>(two<kTransposed, false>(x[0]), two<kTransposed, false>(x[1]),
                                     two<kTransposed, true>(x[0]), two<kTransposed, true>(x[1]));
    }
  }
};

// core/fp6.h has the layout, which is the same in shared memory.
template <int kDim>
struct Fp6Codec : NaturalOrder {
  static constexpr Dtype kType = Dtype::kFp16;
  static constexpr float kUnit = 16384;
  static constexpr bool kSixteenBit = false;
  static constexpr bool kPacked = true;
  static constexpr BlockLayout kBlock = block_layout(Format::kFp6, kDim);
  static constexpr int kCodeBytes = kBlock.key_bytes;
  static constexpr int kScaleBytes = kBlock.scale_bytes;

  // The scales travel with the keys.
  THRUD_DEVICE static void copy(SharedAddress to, const uint8_t* from, const CacheSide& /*side*/,
                                Part part, uint64_t policy) {
    const int own = ptx::lane_index() * kCopyBytes;
    const int bytes = kCodeBytes + (part == Part::kKey ? kScaleBytes : 0);
    constexpr int kStep = ptx::kWarpSize * kCopyBytes;
#pragma unroll
    for (int done = 0; done < kCodeBytes + kScaleBytes; done += kStep) {
      if (done + kStep <= kCodeBytes || done + own < bytes) {
        ptx::copy_16_async(to + own + done, from + own + done, policy);
      }
    }
  }

  // x is the key's scale and y the value's.
  THRUD_DEVICE static float2 scales(SharedAddress key_block, int token) {
    return ptx::unpack(Dtype::kBf16, ptx::load_shared(key_block + kCodeBytes + 4 * token));
  }

  // Field j of two words, as fp16: the sign goes to bit 15, and the magnitude to bits 11 to 7.
  THRUD_DEVICE static uint32_t field(uint32_t nibbles, uint32_t pairs, int j) {
    const uint32_t placed = j % 4 == 3 ? nibbles >> 4 : nibbles << (8 - 4 * (j % 4));
    return ptx::masked_or(placed, 0x0F000F00, pairs << j & 0x80808080);
  }

  // Two words of the third chunk and two or four of nibbles, each early tokens and then late ones.
  template <int kCount>
  using Stored = Words<kCount == 4 ? 6 : 4>;

  template <bool kTransposed, int kCount>
  THRUD_DEVICE static Stored<kCount> fetch(SharedAddress block, int slice) {
    const int lane = ptx::lane_index();
    const SharedAddress rows =
        block + slice / (4 / kCount) * fp6::kGroupBytes + lane % kBlockTokens * fp6::kChunkRowBytes;
    Stored<kCount> stored;
    if constexpr (kCount == 4) {
      ptx::load_matrices<kTransposed, 2>(stored.x, rows + 2 * fp6::kChunkBytes);
      ptx::load_matrices<kTransposed, 4>(stored.x + 2,
                                         rows + lane / kBlockTokens * fp6::kChunkBytes);
    } else {
      // Part of a group, shifted so that the part begins at field 0.
      const int first_field = slice % (4 / kCount) * 2 * kCount;
      const int chunk = lane < kBlockTokens ? 2 : first_field / 4;
      ptx::load_matrices<kTransposed, 4>(stored.x, rows + chunk * fp6::kChunkBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        stored.x[half] <<= first_field;
        if constexpr (kCount == 1) stored.x[2 + half] >>= 4 * (first_field % 4);
      }
    }
    return stored;
  }

  template <bool kTransposed, int kCount>
  THRUD_DEVICE static void widen(Fragment (&a)[kCount], const Stored<kCount>& stored) {
    const auto at = [&](int half, int j) {
      return field(stored.x[2 + j / 4 * 2 + half], stored.x[half], j);
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      a[i] = from_quarters<kTransposed>(at(0, 2 * i), at(1, 2 * i), at(0, 2 * i + 1),
                                        at(1, 2 * i + 1));
    }
  }
};

template <Format kFormat, int kDim>
struct Codec;

template <int kDim>
struct Codec<Format::kBf16, kDim> : SixteenBitCodec<Dtype::kBf16, kDim> {};

template <int kDim>
struct Codec<Format::kFp16, kDim> : SixteenBitCodec<Dtype::kFp16, kDim> {};

template <int kDim>
struct Codec<Format::kFp8, kDim> : Fp8Codec<kDim> {};

template <int kDim>
struct Codec<Format::kFp6, kDim> : Fp6Codec<kDim> {};

}  // namespace thrud::cuda

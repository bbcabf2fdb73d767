// A codec knows how a format's block of 16 tokens is copied to shared memory, and how it becomes
// MMA operands in registers from there. Each has:
//
//   kType          what the MMA multiplies in
//   kUnit          what an operand must be multiplied by to give the stored number
//   copy           one warp copies a block's keys or values
//   Keys, Values   the decoder of each, which has:
//     fetch        reads a slice of a block, 16 channels for each fragment that it will make
//     widen        makes those fragments: tokens x channels, or transposed
//   kInterleaved   whether a fragment of keys has the even pairs of its 16 channels first, which q
//                  must match, and a transposed fragment the even channels
//   pair_in_word   which pair of 16 channels each pair of a fragment's columns is
#pragma once

#include "core/decode.h"
#include "core/paths.h"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/traits.cuh"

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
  static constexpr bool kInterleaved = false;
  THRUD_DEVICE static constexpr int pair_in_word(int word) { return word; }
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
                                uint64_t policy) {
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

  // The same for rows of only `bytes`, which are filled up with zeros.
  THRUD_DEVICE static void copy_narrow(SharedAddress to, const uint8_t* from, const CacheSide& side,
                                       int bytes, uint64_t policy) {
    constexpr int kLanes = lesser(kChunks, ptx::kWarpSize);
    constexpr int kTokensAtOnce = ptx::kWarpSize / kLanes;
    const int token = ptx::lane_index() / kLanes;
#pragma unroll
    for (int first = 0; first < kChunks; first += kLanes) {
      int chunk = first + ptx::lane_index() % kLanes;
      // With mma.sync, addresses worked out ahead of the tiles would spill at the widest rows.
      if constexpr (kChunks > kLanes && !ptx::kHasWgmma) chunk = static_cast<int>(ptx::here(chunk));
      const bool exists = chunk * kCopyBytes < bytes;
      const uint8_t* own = from + token * side.token_stride + (exists ? chunk * kCopyBytes : 0);
#pragma unroll
      for (int done = 0; done < kBlockTokens; done += kTokensAtOnce) {
        ptx::copy_16_async(to + done / 8 * 8 * kRowBytes + offset(token + done % 8, chunk), own,
                           exists ? kCopyBytes : 0, policy);
        own += kTokensAtOnce * side.token_stride;
      }
    }
  }

  THRUD_DEVICE static void prefetch(const uint8_t* from, const CacheSide& side, int bytes) {
    const int lane = ptx::lane_index();
    for (int at = lane / kBlockTokens * 128; at < bytes; at += 256) {
      ptx::prefetch_line(from + lane % kBlockTokens * side.token_stride + at);
    }
  }

  // A weight of 0 does not hide a NaN, so values that nobody sees must go. A lane clears half a
  // row.
  THRUD_DEVICE static void clear_token(SharedAddress block) {
    const auto lane = static_cast<int>(ptx::here(threadIdx.x) % ptx::kWarpSize);
#pragma unroll 1
    for (int chunk = lane / kBlockTokens; chunk < kChunks; chunk += 2) {
      mark<Path::kRare>();
      ptx::store_shared(block + offset(lane % kBlockTokens, chunk), uint4{});
    }
  }
};

template <Dtype kStored, int kDim>
struct SixteenBitCodec : PlainRows<2 * kDim>, NaturalOrder {
  static constexpr Dtype kType = kStored;
  static constexpr float kUnit = 1;
  static constexpr bool kSixteenBit = true;
  using Keys = SixteenBitCodec;
  using Values = SixteenBitCodec;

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
  using Keys = Fp8Codec;
  using Values = Fp8Codec;

  // ldmatrix moves pairs of bytes, so a lane gets channels 4c to 4c + 3 of a key, and channels 2g
  // and 2g + 1 of two values.
  THRUD_DEVICE static constexpr int pair_in_word(int word) { return word % 4 * 2 + word / 4; }
  static constexpr bool kInterleaved = true;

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

// Packed codes become the fp16 number value x 2^-14. core/packed.h has their layout, which is the
// same in shared memory. Words come in twos: the early tokens', and the late ones'.
template <class Code>
struct Unpacker;

template <class Code>
THRUD_DEVICE SharedAddress packed_rows(SharedAddress block, int group) {
  return block + group * Code::kGroupBytes +
         ptx::lane_index() % kBlockTokens * packed::kChunkRowBytes;
}

template <>
struct Unpacker<packed::E2m3> {
  // Two words of the third chunk, and two or four of nibbles.
  template <int kCount>
  using Stored = Words<kCount == 4 ? 6 : 4>;

  template <bool kTransposed, int kCount>
  THRUD_DEVICE static Stored<kCount> fetch(SharedAddress block, int slice) {
    const int lane = ptx::lane_index();
    const SharedAddress rows = packed_rows<packed::E2m3>(block, slice / (4 / kCount));
    Stored<kCount> stored;
    if constexpr (kCount == 4) {
      ptx::load_matrices<kTransposed, 2>(stored.x, rows + 2 * packed::kChunkBytes);
      ptx::load_matrices<kTransposed, 4>(stored.x + 2,
                                         rows + lane / kBlockTokens * packed::kChunkBytes);
    } else {
      // Part of a group, shifted so that the part begins at field 0.
      const int first_field = slice % (4 / kCount) * 2 * kCount;
      const int chunk = lane < kBlockTokens ? 2 : first_field / 4;
      ptx::load_matrices<kTransposed, 4>(stored.x, rows + chunk * packed::kChunkBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        stored.x[half] <<= first_field;
        if constexpr (kCount == 1) stored.x[2 + half] >>= 4 * (first_field % 4);
      }
    }
    return stored;
  }

  // Slice 0 or 1 of the first group, or else the half group, of a row of 96. It has no branch,
  // since the warps of one MMA ask for different slices.
  template <bool kTransposed>
  THRUD_DEVICE static Stored<2> fetch_third(SharedAddress block, int slice) {
    using packed::kChunkBytes;
    const int lane = ptx::lane_index();
    const bool half_group = slice >= 2;
    const int row = (half_group && lane < kBlockTokens ? lane % 8 : lane % kBlockTokens);
    const int nibbles_at = half_group ? packed::E2m3::kGroupBytes : slice * kChunkBytes;
    const int pairs_at = half_group ? nibbles_at + kChunkBytes : 2 * kChunkBytes;
    Stored<2> stored;
    ptx::load_matrices<kTransposed, 4>(stored.x, block + row * packed::kChunkRowBytes +
                                                     (lane < kBlockTokens ? pairs_at : nibbles_at));
    // Each word gets the signs at the top of its high byte, and the lowest bits at the top of its
    // low one. Bytes 4 to 7 of a selector are those of the word moved up a nibble.
    constexpr uint32_t kOfHalfGroup[] = {0x2604, 0x3715};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t selector = half_group ? kOfHalfGroup[half] : 0x3210 + 0x4444 * slice;
      stored.x[half] = __byte_perm(stored.x[half], stored.x[half] << 4, selector);
    }
    return stored;
  }

  // The sign goes to bit 15, and the magnitude to bits 11 to 7.
  THRUD_DEVICE static uint32_t field(const uint32_t* words, int half, int j) {
    const uint32_t nibbles = words[2 + j / 4 * 2 + half];
    const uint32_t placed = j % 4 == 3 ? nibbles >> 4 : nibbles << (8 - 4 * (j % 4));
    return ptx::masked_or(placed, 0x0F000F00, words[half] << j & 0x80808080);
  }
};

template <>
struct Unpacker<packed::Int4> {
  template <int kCount>
  using Stored = Words<kCount == 4 ? 4 : 2>;

  template <bool kTransposed, int kCount>
  THRUD_DEVICE static Stored<kCount> fetch(SharedAddress block, int slice) {
    const SharedAddress rows = packed_rows<packed::Int4>(block, slice / (4 / kCount));
    const int first_field = slice % (4 / kCount) * 2 * kCount;
    const int chunk = kCount == 4 ? ptx::lane_index() / kBlockTokens : first_field / 4;
    Stored<kCount> stored;
    ptx::load_matrices<kTransposed, kCount == 4 ? 4 : 2>(stored.x,
                                                         rows + chunk * packed::kChunkBytes);
    if constexpr (kCount == 1) {
      for (uint32_t& word : stored.x) word >>= 4 * (first_field % 4);
    }
    return stored;
  }

  template <bool kTransposed>
  THRUD_DEVICE static Stored<2> fetch_third(SharedAddress block, int slice) {
    return fetch<kTransposed, 2>(block, lesser(slice, 2));
  }

  // A nibble n in a half's low byte is the subnormal n x 2^-24 or n x 2^-20.
  THRUD_DEVICE static uint32_t field(const uint32_t* words, int half, int j) {
    constexpr uint32_t kTwoToThe10 = 0x64006400;
    constexpr uint32_t kTwoToThe6 = 0x54005400;
    constexpr uint32_t kLowest = 0x8F808F80;  // -7.5 x 2^-14.
    const uint32_t byte = words[j / 4 * 2 + half] >> (j % 4 / 2 * 8);
    return j % 2 == 0 ? ptx::fma_of_fp16_pairs(byte & 0x000F000F, kTwoToThe10, kLowest)
                      : ptx::fma_of_fp16_pairs(byte & 0x00F000F0, kTwoToThe6, kLowest);
  }
};

template <class Code, int kDim>
struct PackedDecoder : Unpacker<Code> {
  // A slice past kDim repeats the last. Fragments past kDim are of no use.
  template <bool kTransposed, int kCount>
  THRUD_DEVICE static auto fetch(SharedAddress block, int slice) {
    using Base = Unpacker<Code>;
    if constexpr (kDim == power_of_two_width(kDim)) {
      return Base::template fetch<kTransposed, kCount>(block, slice);
    } else if constexpr (kDim % kGroupChannels == 0) {
      return Base::template fetch<kTransposed, kCount>(block,
                                                       lesser(slice, kDim / 16 / kCount - 1));
    } else if constexpr (kCount == 2) {
      return Base::template fetch_third<kTransposed>(block, slice);
    } else {
      static_assert(kDim == 96 && kCount == 4);
      if (slice == 0) return Base::template fetch<kTransposed, kCount>(block, slice);
      const auto half_group = Base::template fetch_third<kTransposed>(block, 2);
      typename Base::template Stored<kCount> stored{};
      memcpy(&stored, &half_group, sizeof half_group);
      return stored;
    }
  }

  template <bool kTransposed, int kCount, class Stored>
  THRUD_DEVICE static void widen(Fragment (&a)[kCount], const Stored& stored) {
    const auto at = [&](int half, int j) { return Unpacker<Code>::field(stored.x, half, j); };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      a[i] = from_quarters<kTransposed>(at(0, 2 * i), at(1, 2 * i), at(0, 2 * i + 1),
                                        at(1, 2 * i + 1));
    }
  }
};

template <class T>
struct PackedCodec : NaturalOrder {
  static constexpr Dtype kType = Dtype::kFp16;
  static constexpr float kUnit = 16384;
  static constexpr bool kSixteenBit = false;
  static constexpr bool kPacked = true;
  static constexpr bool kGeneral = T::kGeneral;
  static constexpr BlockLayout kBlock = block_layout(T::kFormat, T::kInstance.head);
  using Keys = PackedDecoder<packed::CodeOf<T::kFormat, Part::kKey>, T::kKeyDim>;
  using Values = PackedDecoder<packed::CodeOf<T::kFormat, Part::kValue>, T::kValueDim>;

  // `block` is its start. The scales travel with the keys.
  template <Part kPart>
  THRUD_DEVICE static void copy(SharedAddress to, const uint8_t* block, const Cache& /*cache*/,
                                uint64_t policy) {
    constexpr int kFirst = kPart == Part::kKey ? 0 : kKeyBytes + kScaleBytes;
    constexpr int kBytes = kPart == Part::kKey ? kKeyBytes + kScaleBytes : kValueBytes;
    constexpr int kStep = ptx::kWarpSize * kCopyBytes;
    const int own = ptx::lane_index() * kCopyBytes;
#pragma unroll
    for (int done = 0; done < kBytes; done += kStep) {
      if (done + kStep <= kBytes || done + own < kBytes) {
        ptx::copy_16_async(to + own + done, block + own + kFirst + done, policy);
      }
    }
  }

  // x is the key's scale and y the value's.
  THRUD_DEVICE static float2 scales(SharedAddress key_block, int token) {
    return ptx::unpack(Dtype::kBf16, ptx::load_shared(key_block + kKeyBytes + 4 * token));
  }

 private:
  static constexpr int kKeyBytes = kBlock.key_bytes;
  static constexpr int kScaleBytes = kBlock.scale_bytes;
  static constexpr int kValueBytes = kBlock.value_bytes;
};

template <class T, class Rows>
struct PlainCodec : Rows {
  static_assert(T::kKeyDim == T::kValueDim, "plain keys and values share one layout");
  static constexpr bool kGeneral = T::kGeneral;

  template <Part kPart>
  THRUD_DEVICE static void copy(SharedAddress to, const uint8_t* block, const Cache& cache,
                                uint64_t policy) {
    if constexpr (T::kGeneral) {
      Rows::copy_narrow(to, block, cache.side(kPart), row_bytes(cache, kPart), policy);
    } else {
      Rows::copy(to, block, cache.side(kPart), policy);
    }
  }

  THRUD_DEVICE static void prefetch(const uint8_t* block, const Cache& cache, Part part) {
    Rows::prefetch(block, cache.side(part), row_bytes(cache, part));
  }

 private:
  THRUD_DEVICE static int row_bytes(const Cache& cache, Part part) {
    return (T::kGeneral ? cache.head.dim(part) : T::kKeyDim) * (Rows::kSixteenBit ? 2 : 1);
  }
};

template <class T, Format = T::kFormat>
struct Codec : PackedCodec<T> {};

template <class T>
struct Codec<T, Format::kBf16> : PlainCodec<T, SixteenBitCodec<Dtype::kBf16, T::kKeyDim>> {};

template <class T>
struct Codec<T, Format::kFp16> : PlainCodec<T, SixteenBitCodec<Dtype::kFp16, T::kKeyDim>> {};

template <class T>
struct Codec<T, Format::kFp8> : PlainCodec<T, Fp8Codec<T::kKeyDim>> {};

}  // namespace thrud::cuda

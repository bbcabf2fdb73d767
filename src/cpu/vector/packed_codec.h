// Unpacks packed blocks (core/packed.h) to pairs of int16. Eight times an e2m3 or int4 number is an
// integer up to 60, so the products are exact, and twice as many fit in an instruction as floats.
#pragma once

#include "cpu/vector/product.h"
#include "cpu/vector/tile.h"

namespace thrud::cpu::THRUD_SET {

template <Format kFormat>
class PackedCodec {
 public:
  using Cells = Isa::SmallIntegerCells;
  static constexpr bool kPacked = true;
  static constexpr float kCellValue = 1.0F / 8;
  static constexpr int kUnpackFetches = 2 * kTileBlocks;

  // NOLINTNEXTLINE(*-member-init): widened_ is written before it is read.
  explicit PackedCodec(const Cache& cache)
      : stored_(cache.stored), scales_at_(cache.block().key_bytes) {}

  // Where a channel lies in the product with V.
  static int column_of(int channel) { return channel; }

  void load_scales(const Tile& tile, Strip& key_scales, Strip& value_scales) const {
    for (int i = 0; i < kStripVectors; ++i) {
      const int token = i * kLanes;
      const auto pairs = load<Words>(tile.keys.at[token / kBlockTokens] + scales_at_ +
                                     int64_t{4} * (token % kBlockTokens));
      key_scales.at[i] = as<Floats>(pairs << 16);
      value_scales.at[i] = as<Floats>(pairs & 0xFFFF0000);
    }
  }

  // A lane is a token, and a cell two channels.
  void unpack_keys(const Tile& tile, int group, Panel<Cells>& panel, Lookahead& ahead) {
    const Blocks blocks = whole_group<KeyCode>(tile.keys, stored_.key_dim, group);
    for (int i = 0; i < kStripVectors; ++i) {
      const uint8_t* codes = row_of(blocks, int64_t{i} * kLanes);
      Several<Words, 4> pairs{};
      if constexpr (KeyCode::kChunks == 3) pairs = Isa::load_columns(codes + kPairsAt);
      THRUD_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (i * kLanes % kBlockTokens == 0) ahead.fetch();
        const auto nibbles = Isa::load_columns(codes + int64_t{half} * packed::kChunkBytes);
        THRUD_UNROLL
        for (int word = 0; word < 4; ++word) {
          THRUD_UNROLL
          for (int j = 4 * half; j < 4 * half + 2; ++j) {
            const auto cells = decode(KeyCode{}, nibbles.at[word], pairs.at[word], Words{} + j);
            put_pairs(panel, 4 * j + word, i, cells.at[0]);
            put_pairs(panel, 4 * (j + 2) + word, i, cells.at[1]);
          }
        }
      }
    }
  }

  // A lane is a channel, and a cell two tokens. Any bytes give finite numbers, so tokens that no
  // row sees need no care.
  void unpack_values(const Tile& tile, int group, uint64_t /*seen*/, Panel<Cells>& panel,
                     Lookahead& ahead) {
    const Blocks blocks = whole_group<ValueCode>(tile.values, stored_.value_dim, group);
    for (int first = 0; first < kTileTokens; first += kFetchTokens) {
      ahead.fetch();
      const uint8_t* codes = row_of(blocks, first);
      THRUD_PRAGMA(GCC unroll 1)
      for (int token = 0; token < kFetchTokens; token += 2) {
        const auto row = decode_token_pair(codes + int64_t{token} * packed::kChunkRowBytes);
        THRUD_UNROLL
        for (int i = 0; i < kStripVectors; ++i) {
          put_pairs(panel, first / 2 + token / 2, i, row.at[i]);
        }
      }
    }
  }

 private:
  using KeyCode = packed::CodeOf<kFormat, Part::kKey>;
  using ValueCode = packed::CodeOf<kFormat, Part::kValue>;
  static constexpr int kPairsAt = 2 * packed::kChunkBytes;
  static constexpr int kFetchTokens = kTileTokens / kUnpackFetches;

  THRUD_INLINE static const uint8_t* row_of(const Blocks& blocks, size_t token) {
    return blocks.at[token / kBlockTokens] + token % kBlockTokens * packed::kChunkRowBytes;
  }

  // Where a group lies in each block. A half group is first copied into the layout of a whole one.
  // Its added channels are finite, and meet zeros in q or are dropped from the output.
  template <class Code>
  THRUD_INLINE Blocks whole_group(Blocks blocks, int dim, int group) {
    for (const uint8_t*& block : blocks.at) block += group * Code::kGroupBytes;
    if (!packed::in_half_group(dim, group * kPanelSize)) return blocks;
    for (int block = 0; block < kTileBlocks; ++block) {
      widen<Code>(blocks.at[block], widened_[block]);
      blocks.at[block] = widened_[block];
    }
    return blocks;
  }

  THRUD_INLINE static Halves pairs_from_low_bytes(Halves x) {
    return (x & 0xF0) << 8 | (x & 0x0F) << 4;
  }

  template <class Code>
  static void widen(const uint8_t* half, uint8_t* whole) {
    memcpy(whole, half, packed::kChunkBytes);
    memset(whole + packed::kChunkBytes, 0, packed::kChunkBytes);
    if constexpr (Code::kChunks == 3) {
      constexpr int kSharedBytes = packed::kChunkBytes / 2;
      for (int at = 0; at < kSharedBytes; at += kVectorBytes) {
        const auto two_tokens = load<Halves>(half + packed::kChunkBytes + at);
        store(whole + kPairsAt + at, pairs_from_low_bytes(two_tokens));
        store(whole + kPairsAt + kSharedBytes + at, pairs_from_low_bytes(two_tokens >> 8));
      }
    }
  }

  // Codes j and j + 2 of every 16-bit word, where j % 4 < 2. They lie in its two bytes, so one
  // pass over bytes decodes both.
  THRUD_INLINE static Several<Ints, 2> decode(packed::E2m3 /*code*/, Words nibbles, Words pairs,
                                              Words j) {
    const Bytes bytes = Isa::decode_e2m3(nibbles >> (j % 4 * 4), pairs, j);
    return {as<Ints>(Isa::low_bytes(bytes)), as<Ints>(as<Shorts>(bytes) >> 8)};
  }

  THRUD_INLINE static Several<Ints, 2> decode(packed::Int4 /*code*/, Words nibbles, Words /*pairs*/,
                                              Words j) {
    const Words fields = nibbles >> (j % 4 * 4);
    constexpr uint32_t kTimesEight = 0x00780078;
    return {as<Ints>(as<Shorts>(fields << 3 & kTimesEight) - 60),
            as<Ints>(as<Shorts>(fields >> 5 & kTimesEight) - 60)};
  }

  THRUD_INLINE static Several<Ints, kStripVectors> decode_token_pair(const uint8_t* codes) {
    Several<Ints, kStripVectors> row;
    THRUD_UNROLL
    for (int channel = 0; channel < kPanelSize; channel += kLanes) {
      if (channel % 32 >= 16) continue;  // Decoded with the channel 16 before it.
      const uint8_t* words = codes + int64_t{2} * (channel % 8);
      Words pairs{};
      if constexpr (ValueCode::kChunks == 3) pairs = Isa::load_row_pair(words + kPairsAt);
      const auto cells = decode(
          ValueCode{}, Isa::load_row_pair(words + int64_t{channel / 32} * packed::kChunkBytes),
          pairs, (lane_numbers() + channel) / 8);
      row.at[channel / kLanes] = cells.at[0];
      row.at[(channel + 16) / kLanes] = cells.at[1];
    }
    return row;
  }

  alignas(kCacheLineBytes) uint8_t widened_[kTileBlocks][packed::E2m3::kGroupBytes];
  HeadShape stored_;
  int scales_at_;
};

}  // namespace thrud::cpu::THRUD_SET

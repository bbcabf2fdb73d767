// Unpacks bf16, fp16 and fp8 rows to floats.
#pragma once

#include "cpu/vector/product.h"
#include "cpu/vector/tile.h"

namespace thrud::cpu::THRUD_SET {

template <Format kFormat>
class PlainCodec {
 public:
  using Cells = Floats;
  static constexpr bool kPacked = false;
  static constexpr float kCellValue = kFormat == Format::kFp8 ? 256 : 1;
  static constexpr int kUnpackFetches = kFormat == Format::kFp8 ? 8 : 16;

  // NOLINTNEXTLINE(*-member-init): widened_ is written before it is read.
  explicit PlainCodec(const Cache& cache) : cache_(cache) {}

  // Where a channel lies in the product with V. A word's channels go to the same lane of
  // neighbouring vectors, which is cheaper to undo once than for every token.
  static int column_of(int channel) {
    const int word = channel / kWordChannels;
    return (word / kLanes * kWordChannels + channel % kWordChannels) * kLanes + word % kLanes;
  }

  // A lane is a token.
  void unpack_keys(const Tile& tile, int group, Panel<Floats>& panel, Lookahead& ahead) {
    const Group keys = whole_group(tile.keys, Part::kKey, group);
    for (int i = 0; i < kStripVectors; ++i) {
      const uint8_t* rows = keys.row(i * kLanes);
      for (int first = 0; first < kGroupWords; first += 4) {
        if ((i * kGroupWords + first) % kFetchWords == 0) ahead.fetch();
        const auto words = Isa::load_columns(rows + int64_t{4} * first, keys.token_stride);
        THRUD_UNROLL
        for (int word = 0; word < 4; ++word) {
          const auto channels = decode(words.at[word]);
          THRUD_UNROLL
          for (int c = 0; c < kWordChannels; ++c) {
            panel.at[(first + word) * kWordChannels + c][i] = channels.at[c];
          }
        }
      }
    }
  }

  // A lane is a channel. A token that no row sees may hold a NaN, and becomes 0.
  void unpack_values(const Tile& tile, int group, uint64_t seen, Panel<Floats>& panel,
                     Lookahead& ahead) {
    const Group values = whole_group(tile.values, Part::kValue, group);
    for (int token = 0; token < kTileTokens; ++token) {
      if (token % (kTileTokens / kUnpackFetches) == 0) ahead.fetch();
      const uint8_t* row = (seen >> token & 1) != 0 ? values.row(token) : kZeros;
      THRUD_UNROLL
      for (int i = 0; i < kStripVectors; i += kWordChannels, row += kVectorBytes) {
        const auto channels = decode(load<Words>(row));
        THRUD_UNROLL
        for (int c = 0; c < kWordChannels; ++c) panel.at[token][i + c] = channels.at[c];
      }
    }
  }

 private:
  static constexpr int kWordChannels = 32 / bits_of(format_info(kFormat).keys);
  static constexpr int kGroupWords = kPanelSize / kWordChannels;
  static constexpr int kFetchWords = kStripVectors * kGroupWords / kUnpackFetches;
  static constexpr int64_t kGroupBytes = int64_t{4} * kGroupWords;
  static constexpr uint8_t kZeros[kGroupBytes] = {};

  // kPanelSize channels of a tile's keys or values.
  struct Group {
    Blocks blocks;
    int64_t token_stride;

    [[nodiscard]] THRUD_INLINE const uint8_t* row(int token) const {
      return blocks.at[token / kBlockTokens] + token % kBlockTokens * token_stride;
    }
  };

  THRUD_INLINE Group whole_group(Blocks blocks, Part part, int group) {
    for (const uint8_t*& block : blocks.at) block += group * kGroupBytes;
    const Group stored{blocks, cache_.side(part).token_stride};
    const int channels = cache_.head.dim(part) - group * kPanelSize;
    return channels >= kPanelSize ? stored : widen(stored, channels * 4 / kWordChannels);
  }

  // Copies a row's narrower last group, and fills it up with zeros.
  Group widen(const Group& narrow, int bytes) {
    constexpr int kStep = 16;  // Divides the bytes of every row.
    for (int token = 0; token < kTileTokens; ++token) {
      const uint8_t* row = narrow.row(token);
      THRUD_UNROLL
      for (int at = 0; at < kGroupBytes; at += kStep) {
        memcpy(widened_[token] + at, at < bytes ? row + at : kZeros, kStep);
      }
    }
    Group whole{{}, kGroupBytes};
    for (int64_t block = 0; block < kTileBlocks; ++block) {
      whole.blocks.at[block] = widened_[block * kBlockTokens];
    }
    return whole;
  }

  // The fp16 numbers that are 1/256 of the e4m3 numbers in the high bytes.
  THRUD_INLINE static Words e4m3_as_fp16(Halves codes) {
    const Halves bits = as<Halves>(as<Shorts>(codes) >> 1) & 0xBF80;
    return as<Words>(bits | ((bits + 0x80) & 0x4000));  // Only a NaN's bits carry that far.
  }

  THRUD_INLINE static Several<Floats, kWordChannels> decode(Words words) {
    if constexpr (kFormat == Format::kBf16) {
      return {as<Floats>(words << 16), as<Floats>(words & 0xFFFF0000)};
    } else if constexpr (kFormat == Format::kFp16) {
      return Isa::split_fp16(words);
    } else {
      const auto even = Isa::split_fp16(e4m3_as_fp16(as<Halves>(words) << 8));
      const auto odd = Isa::split_fp16(e4m3_as_fp16(as<Halves>(words)));
      return {even.at[0], odd.at[0], even.at[1], odd.at[1]};
    }
  }

  alignas(kCacheLineBytes) uint8_t widened_[kTileTokens][kGroupBytes];
  const Cache& cache_;
};

}  // namespace thrud::cpu::THRUD_SET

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
  static constexpr int kUnpackLines = kFormat == Format::kFp8 ? 0 : 64;

  explicit PlainCodec(const Cache& cache)
      : key_stride_(cache.keys.token_stride), value_stride_(cache.values.token_stride) {}

  // Where a channel lies in the product with V. A word's channels go to the same lane of
  // neighbouring vectors, which is cheaper to undo once than for every token.
  static int column_of(int channel) {
    const int word = channel / kWordChannels;
    return (word / kLanes * kWordChannels + channel % kWordChannels) * kLanes + word % kLanes;
  }

  // A lane is a token.
  void unpack_keys(const Tile& tile, int group, Panel<Floats>& panel, Lookahead ahead) const {
    for (int i = 0; i < kStripVectors; ++i) {
      const int block = i * kLanes / kBlockTokens;
      const int64_t offset = i * kLanes % kBlockTokens * key_stride_ + group * kGroupBytes;
      for (int first = 0; first < kGroupWords; first += 4) {
        ahead.fetch(kUnpackLines / (kStripVectors * kGroupWords / 4));
        const auto words =
            Isa::load_columns(tile.keys[block] + offset + int64_t{4} * first, key_stride_);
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
                     Lookahead ahead) const {
    for (int token = 0; token < kTileTokens; ++token) {
      const int block = token / kBlockTokens;
      const int64_t offset = token % kBlockTokens * value_stride_ + group * kGroupBytes;
      ahead.fetch(kUnpackLines / kTileTokens);
      const uint8_t* row = (seen >> token & 1) != 0 ? tile.values[block] + offset : kZeros;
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
  static constexpr int64_t kGroupBytes = int64_t{4} * kGroupWords;
  static constexpr uint8_t kZeros[kGroupBytes] = {};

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

  int64_t key_stride_;
  int64_t value_stride_;
};

}  // namespace thrud::cpu::THRUD_SET

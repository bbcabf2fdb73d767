// An instruction set's kernels. Included last by each file of sets/, with its Isa defined.
#pragma once

#include "cpu/vector/append.h"
#include "cpu/vector/attend.h"
#include "cpu/vector/expand.h"

namespace thrud::cpu::THRUD_SET {

inline void attend(const AttentionProblem& problem, const Piece& piece, const Partials& partials,
                   void* scratch) {
  switch (problem.cache.format) {
    case Format::kBf16:
      return attend_with<PlainCodec<Format::kBf16>>(problem, piece, partials, scratch);
    case Format::kFp16:
      return attend_with<PlainCodec<Format::kFp16>>(problem, piece, partials, scratch);
    case Format::kFp8:
      return attend_with<PlainCodec<Format::kFp8>>(problem, piece, partials, scratch);
    case Format::kFp6:
      return attend_with<PackedCodec<Format::kFp6>>(problem, piece, partials, scratch);
    case Format::kK6v4:
      return attend_with<PackedCodec<Format::kK6v4>>(problem, piece, partials, scratch);
    case Format::kInt4:
      return attend_with<PackedCodec<Format::kInt4>>(problem, piece, partials, scratch);
  }
}

inline uint32_t read_lines(const uint8_t* data, int64_t lines) {
  Words folded{};
  for (int64_t line = 0; line < lines; ++line, data += kCacheLineBytes) {
    THRUD_UNROLL
    for (int at = 0; at < kCacheLineBytes; at += kVectorBytes) folded ^= load<Words>(data + at);
  }
  return largest_lane(folded)[0];
}

inline constexpr Kernels kKernels{kScratchBytes, attend,     merge_pieces,
                                  append_row,    expand_row, read_lines};

}  // namespace thrud::cpu::THRUD_SET

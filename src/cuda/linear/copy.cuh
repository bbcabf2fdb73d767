// Copying rows into a stage of the ring with cp.async, by kCopyingThreads threads.
#pragma once

#include "cuda/linear/ring.cuh"

namespace thrud::cuda::projection {

THRUD_DEVICE int floor_log2(int x) { return 31 - __clz(x); }

// The place of a byte in a tile. Each row has its pieces in another order, to spread the banks.
// Padding the rows would do that too, but copies to places that are not aligned are slower.
THRUD_DEVICE int swizzled(int row, int width, int byte) {
  return (row * width + (row & 7) * kPieceBytes) ^ byte;
}

// Copies `bytes`, 0 to 16, and fills the rest of the piece with zeros. A weight is read once: it is
// fetched ahead, and is the first to leave L2. Both would harm x.
template <bool kReadOnce>
THRUD_DEVICE void copy_piece_async(ptx::SharedAddress to, const uint8_t* from, int bytes) {
  if constexpr (kReadOnce) {
    // With a policy, ptxas 13.0 makes an illegal instruction of an address in two registers.
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2, %3;" ::"r"(to),
        "l"(from), "r"(bytes), "l"(ptx::eviction_policy(true))
        : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes)
                 : "memory");
  }
}

// The same from any address, slowly, and done when it returns.
THRUD_DEVICE void copy_piece_unaligned(ptx::SharedAddress to, const uint8_t* from, int bytes) {
#pragma unroll 1
  for (int at = 0; at < kPieceBytes; at += 4) {
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (at + i < bytes) word |= uint32_t{__ldcg(from + at + i)} << 8 * i;
    }
    ptx::store_shared(to + at, word);
  }
}

THRUD_DEVICE void copy_word_async(ptx::SharedAddress to, const uint8_t* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// Of a tile in a stage. A panel is kBankBytes of every row, swizzled: what TMA writes and wgmma
// reads.
enum class Order : uint8_t { kRows, kSwizzledRows, kPanels };

// A matrix, and the place of its tile in a stage.
template <Order kOrder, bool kReadOnce>
struct Operand {
  Rows rows;
  int length;  // Bytes of a row. What lies past them becomes zero.
  int offset;
  int width;  // Bytes of a row of the tile: a power of two.
  int panel_bytes;

  [[nodiscard]] THRUD_DEVICE bool aligned() const {
    return (reinterpret_cast<uintptr_t>(rows.data) | rows.stride) % kPieceBytes == 0;
  }

  [[nodiscard]] THRUD_DEVICE int place_of(int row, int byte) const {
    if constexpr (kOrder == Order::kRows) return row * width + byte;
    if constexpr (kOrder == Order::kSwizzledRows) return swizzled(row, width, byte);
    return byte / kBankBytes * panel_bytes + swizzled(row, kBankBytes, byte % kBankBytes);
  }

  // The `index`-th tile along the rows.
  THRUD_DEVICE void copy(int thread, ptx::SharedAddress stage, RowRun run, int index) const {
    constexpr int kSpan = kCopyingThreads * kPieceBytes;
    const int span = lesser(width, kSpan);
    const int row_bits = floor_log2(kSpan) - floor_log2(span);  // Of the rows copied at once.
    const int place = thread * kPieceBytes;
    const int row = place >> floor_log2(span);
    const int turns = (run.count - row + (1 << row_bits) - 1) >> row_bits;
#pragma unroll 1
    for (int column = place & (span - 1); column < width; column += kSpan) {
      const int at = index * width + column;
      const int bytes = clamped(length - at, 0, kPieceBytes);
      const uint8_t* from = rows.row(run.first + row) + (bytes > 0 ? at : 0);
      int to_row = run.to + row;
      // The XOR comes last, so that ptxas cannot split the address: see copy_piece_async().
      const auto to = [&] {
        return (stage + offset + place_of(to_row, column & -kBankBytes)) ^ column % kBankBytes;
      };
      const auto next = [&] {
        from += rows.stride << row_bits;
        to_row += 1 << row_bits;
      };
      if (aligned()) {
#pragma unroll 4
        for (int turn = 0; turn < turns; ++turn, next())
          copy_piece_async<kReadOnce>(to(), from, bytes);
      } else {
#pragma unroll 1
        for (int turn = 0; turn < turns; ++turn, next()) copy_piece_unaligned(to(), from, bytes);
      }
    }
  }
};

}  // namespace thrud::cuda::projection

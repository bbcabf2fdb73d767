// Filling a stage of the ring.
#pragma once

#include "core/linear_tiles.h"
#include "cuda/ptx/memory.cuh"

namespace thrud::cuda::projection {

THRUD_DEVICE int floor_log2(int x) { return 31 - __clz(x); }

THRUD_DEVICE void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Returns when at most `pending` groups, from 1 to kMost, are unfinished. The instruction takes a
// constant, so this is one for each count, predicated.
template <int kMost>
THRUD_DEVICE void wait_for_groups(int pending) {
  asm volatile("{ .reg .pred p; setp.eq.s32 p, %0, %1; @p cp.async.wait_group %1; }" ::"r"(pending),
               "n"(kMost)
               : "memory");
  if constexpr (kMost > 1) wait_for_groups<kMost - 1>(pending);
}

// Copies `bytes`, 0 to 16, and fills the rest of the piece with zeros.
THRUD_DEVICE void copy_piece_async(ptx::SharedAddress to, const uint8_t* from, int bytes,
                                   uint64_t policy) {
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2, %3;" ::"r"(to),
      "l"(from), "r"(bytes), "l"(policy)
      : "memory");
}

// The same from any address, slowly.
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

struct Destination {
  ptx::SharedAddress start;
  int pitch;
  int width;  // Bytes of a row: a power of two, and at most one piece for each thread.
};

// Copies `count` rows from byte `first` on. What lies past a row's `length` bytes becomes zero.
THRUD_DEVICE void copy_rows(const Destination& to, const Rows& from, int count, int first,
                            int length, uint64_t policy) {
  const int shift = floor_log2(to.width) - 4;
  const int rows_at_once = kLinearThreads >> shift;
  const int column = ptx::thread_index() * kPieceBytes & (to.width - 1);
  const int bytes = clamped(length - first - column, 0, kPieceBytes);
  int row = ptx::thread_index() >> shift;
  const uint8_t* source = from.row(row) + (bytes > 0 ? first + column : 0);
  ptx::SharedAddress target = to.start + row * to.pitch + column;
  const auto next_row = [&] {
    row += rows_at_once;
    source += rows_at_once * from.stride;
    target += rows_at_once * to.pitch;
  };
  if ((reinterpret_cast<uintptr_t>(from.data) | from.stride) % kPieceBytes == 0) {
#pragma unroll 2
    for (; row < count; next_row()) copy_piece_async(target, source, bytes, policy);
  } else {
#pragma unroll 1
    for (; row < count; next_row()) copy_piece_unaligned(target, source, bytes);
  }
}

}  // namespace thrud::cuda::projection

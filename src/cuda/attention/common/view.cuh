// What the rows of a piece see, taken together.
#pragma once

#include "core/schedule.h"
#include "cuda/ptx/arch.cuh"

namespace thrud::cuda {

struct RowPlace {
  int token;  // Of the request.
  int head;   // Query head.
};

THRUD_DEVICE RowPlace place_of(const AttentionProblem& problem, const Piece& piece, int row) {
  const int token = (piece.first_row + row) / problem.group;
  return {token, (piece.head - token) * problem.group + piece.first_row + row};
}

struct View {
  Visible by_any;
  Range by_all;

  THRUD_DEVICE static View without_tree(const AttentionProblem& problem, const Piece& piece) {
    const int first = place_of(problem, piece, 0).token;
    const int last = place_of(problem, piece, piece.rows - 1).token;
    const Range range = reach(problem, piece.request, first, last);
    return {{range.begin, range.end, 0}, seen_by_all(problem, piece.request, first, last)};
  }

  // A whole warp calls this.
  THRUD_DEVICE static View of(const AttentionProblem& problem, const Piece& piece) {
    View view = without_tree(problem, piece);
    rarely_if(problem.tree_mask != nullptr && !ptx::uniform(view.by_any.end == 0),
              [&] { view.by_any = seen_by_any_node(problem, piece, view.by_any.end); });
    return view;
  }

  THRUD_DEVICE static Visible seen_by_any_node(const AttentionProblem& problem, const Piece& piece,
                                               int end) {
    const int first = place_of(problem, piece, 0).token;
    const int last = place_of(problem, piece, piece.rows - 1).token;
    int begin = end;
    uint64_t shown = 0;
#pragma unroll 1
    for (int token = first + ptx::lane_index(); token <= last; token += ptx::kWarpSize) {
      mark<Path::kRare>();
      const Visible visible = visible_to<Path::kRare>(problem, piece.request, token);
      if (visible.end == 0) continue;
      begin = lesser(begin, visible.begin);
      shown |= ~visible.hidden;
    }
    const auto any = [](uint64_t bits) -> uint64_t {
      return __reduce_or_sync(ptx::kAllLanes, static_cast<uint32_t>(bits));
    };
    return {__reduce_min_sync(ptx::kAllLanes, begin), end, ~(any(shown) | any(shown >> 32) << 32)};
  }
};

THRUD_DEVICE bool needs_mask(const Range& seen_by_all, int first_position, int count) {
  const bool outside =
      first_position < seen_by_all.begin || first_position + count > seen_by_all.end;
  return __builtin_expect(static_cast<long>(outside), 0) != 0;  // NOLINT(google-runtime-int)
}

}  // namespace thrud::cuda

// thrud_expand: which cached token each row of the output holds.
#pragma once

#include "core/cache.h"
#include "core/tensor.h"

namespace thrud {

// `tokens` positions of a request, from `position` on, go to the rows from `row` on.
struct Span {
  int32_t request;
  int32_t position;
  int32_t row;
  int32_t tokens;
};

struct ExpandProblem {
  Cache cache;
  Tensor k;
  Tensor v;
  const Span* spans;  // In order of their rows.
  const int32_t* page_table;
  int64_t page_table_stride;
  int32_t span_count;
  int32_t requests;
  int32_t max_length;  // The tokens that a row of the page table covers.
};

struct RowSource {
  bool cached;
  float filler;  // If not cached: 0 for a row in no span, and NaN for one with a bad index.
  TokenPlace place;
};

// Whatever the arrays hold, this reads inside them, and a cached token lies inside the cache.
THRUD_SHARED RowSource source_of_row(const ExpandProblem& problem, int row) {
  int begun = 0;  // Becomes the number of spans that begin at or before the row.
  for (int end = problem.span_count; begun < end;) {
    const int middle = (begun + end) / 2;
    if (problem.spans[middle].row <= row) {
      begun = middle + 1;
    } else {
      end = middle;
    }
  }
  if (begun == 0) return {false, 0, {}};
  const Span span = problem.spans[begun - 1];
  const int64_t into_span = int64_t{row} - span.row;
  if (into_span >= span.tokens) return {false, 0, {}};

  const int64_t position = span.position + into_span;
  if (span.request < 0 || span.request >= problem.requests || position < 0 ||
      position >= problem.max_length) {
    return {false, NAN, {}};
  }
  const Cache& cache = problem.cache;
  const auto block = static_cast<int>(position / kBlockTokens);
  const int index = block / cache.page_blocks;
  const int page = problem.page_table[span.request * problem.page_table_stride + index];
  return {cache.holds_page(page),
          NAN,
          {page, block - index * cache.page_blocks, static_cast<int>(position % kBlockTokens)}};
}

}  // namespace thrud

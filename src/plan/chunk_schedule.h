// The work of requests whose rows alone fill the GPU. Their items are never cut: each is a block of
// the long-chunk kernel, and the GPU deals them.
#pragma once

#include "core/schedule.h"

namespace thrud {

inline constexpr int kChunkRows = 128;

// A request with fewer than min_rows rows for each KV head is left to another launch.
THRUD_SHARED int chunk_pieces(const AttentionProblem& problem, const Request& request,
                              int min_rows) {
  const int rows = request.tokens * problem.group;
  return rows < min_rows ? 0 : ceil_div(rows, kChunkRows) * problem.cache.kv_heads;
}

// The last rows come first: they see the most, and the GPU should not end on them.
THRUD_SHARED Piece chunk_piece(const AttentionProblem& problem, const Request& request, int index) {
  const int rows = request.tokens * problem.group;
  Piece piece{};
  piece.request = request;
  piece.head = index % problem.cache.kv_heads;
  piece.first_row = (ceil_div(rows, kChunkRows) - 1 - index / problem.cache.kv_heads) * kChunkRows;
  piece.rows = lesser(kChunkRows, rows - piece.first_row);
  piece.tiles = tiles_of_rows(problem, request, piece.first_row, piece.rows);
  piece.count = 1;
  return piece;
}

// However the tokens are shared among the requests.
inline int most_chunk_pieces(const AttentionProblem& problem, int min_rows) {
  const int rows = problem.q.tokens * problem.group;
  return (rows / kChunkRows + lesser(problem.requests, rows / min_rows)) * problem.cache.kv_heads;
}

}  // namespace thrud

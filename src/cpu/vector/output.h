// From numerators and denominators to the output.
#pragma once

#include "cpu/vector/row.h"

namespace thrud::cpu::THRUD_SET {

struct RowPlace {
  int token;  // Of q.
  int head;
};

inline RowPlace place_of(const AttentionProblem& problem, const Piece& piece, int row) {
  const int index = piece.first_row + row;
  return {piece.request.first_token + index / problem.group,
          piece.head * problem.group + index % problem.group};
}

inline void write_output(const AttentionProblem& problem, RowPlace at, Row& numerator,
                         const Denominator& denominator) {
  const bool empty = denominator.sum == 0;
  float lse = empty ? -INFINITY : denominator.top + denominator.shift + std::log(denominator.sum);
  float factor = 1 / denominator.sum;
  if (problem.sinks != nullptr) {
    const MergeWeights weights = merge_weights(lse, problem.sinks[at.head]);
    factor *= weights.a;
    lse = weights.lse;
  }
  if (empty) {
    memset(numerator.at, 0, numerator.size * sizeof(float));
  } else {
    numerator.scale(factor);
  }
  numerator.write(problem.out.row(at.token, at.head), problem.out.dtype);
  if (problem.lse != nullptr) problem.lse[int64_t{at.token} * problem.q.heads + at.head] = lse;
}

inline void write_partial(const Partials& partials, int64_t row, const Row& numerator,
                          const Denominator& denominator) {
  memcpy(partials.numerators + row * numerator.size, numerator.at, numerator.size * sizeof(float));
  partials.denominators[row] = denominator;
}

inline void merge_pieces(const AttentionProblem& problem, const Piece& first,
                         const Partials& partials) {
  for (int row = 0; row < first.rows; ++row) {
    Denominator total = partials.denominators[first.partial_row(0) + row];
    for (int piece = 1; piece < first.count; ++piece) {
      total.top = greater(total.top, partials.denominators[first.partial_row(piece) + row].top);
    }
    total.sum = 0;
    Row numerator(problem.cache.head.value_dim);
    memset(numerator.at, 0, numerator.size * sizeof(float));
    for (int piece = 0; piece < first.count; ++piece) {
      const int64_t index = first.partial_row(piece) + row;
      const float weight = std::exp(partials.denominators[index].top - total.top);
      const float* part = partials.numerators + index * numerator.size;
      total.sum += weight * partials.denominators[index].sum;
      for (int c = 0; c < numerator.size; c += kLanes) {
        store(numerator.at + c, numerator.vector(c) + weight * load<Floats>(part + c));
      }
    }
    write_output(problem, place_of(problem, first, row), numerator, total);
  }
}

}  // namespace thrud::cpu::THRUD_SET

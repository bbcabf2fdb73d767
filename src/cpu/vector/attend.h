// Attention for one piece of the schedule: up to kRowTile query rows over a run of tiles.
#pragma once

#include "cpu/vector/output.h"
#include "cpu/vector/packed_codec.h"
#include "cpu/vector/plain_codec.h"
#include "cpu/vector/softmax.h"

namespace thrud::cpu::THRUD_SET {

// Lives in a worker's scratch. Channels are taken in groups of kPanelSize.
//
// A Codec unpacks one group of a tile into a panel of Cells. A stored number is its cell times
// kCellValue, times its row's scale if kPacked. Unpacking fetches ahead kUnpackFetches times.
template <class Codec>
class alignas(kCacheLineBytes) PieceAttention {
 public:
  // NOLINTNEXTLINE(*-member-init): start_row sets up only the rows in use.
  PieceAttention(const AttentionProblem& problem, const Piece& piece)
      : codec_(problem.cache),
        key_lines_(problem.cache, Part::kKey),
        value_lines_(problem.cache, Part::kValue),
        problem_(problem),
        piece_(piece),
        rows_(piece.rows),
        key_groups_(ceil_div(problem.cache.stored.key_dim, kPanelSize)),
        value_groups_(ceil_div(problem.cache.stored.value_dim, kPanelSize)) {}

  void run(const Partials& partials) {
    for (int row = 0; row < rows_; ++row) start_row(row);
    const Range reached = reach(problem_, piece_.request, piece_.first_row / problem_.group,
                                (piece_.first_row + rows_ - 1) / problem_.group);
    if (reached.size() > 0) {
      Tile tiles[2];  // This one and the next, in turns.
      tiles[piece_.tiles.begin % 2] = locate_tile(problem_, piece_, reached, piece_.tiles.begin);
      for (int index = piece_.tiles.begin; index < piece_.tiles.end; ++index) {
        tiles[(index + 1) % 2] = locate_tile(problem_, piece_, reached, index + 1);
        add_tile(tiles[index % 2], tiles[(index + 1) % 2], index * kTileTokens);
      }
    }
    for (int row = 0; row < rows_; ++row) finish_row(row, partials);
  }

 private:
  using Cells = typename Codec::Cells;
  static constexpr int kMaxGroups = kMaxHeadDim / kPanelSize;

  void add_tile(const Tile& tile, const Tile& next, int start) {
    const uint64_t seen = make_masks(start);
    if (seen == 0) return;
    const int group_fetches = Codec::kUnpackFetches + product_fetches<Cells>(rows_);

    Lookahead next_keys(next.keys, key_lines_, key_groups_ * group_fetches + rows_);
    for (int group = 0; group < key_groups_; ++group) {
      codec_.unpack_keys(tile, group, panel_, next_keys);
      add_product(queries_[group], rows_, panel_, scores_, next_keys);
    }
    weigh_scores(tile, start, next_keys);

    Lookahead next_values(next.values, value_lines_, value_groups_ * group_fetches);
    for (int group = 0; group < value_groups_; ++group) {
      codec_.unpack_values(tile, group, seen, panel_, next_values);
      add_product(weights_, rows_, panel_, numerators_[group], next_values);
    }
  }

  // Returns the tokens that any row sees.
  uint64_t make_masks(int start) {
    uint64_t seen = 0;
    for (int row = 0; row < rows_; ++row) {
      masks_[row] = tile_mask(visible_[row], start, piece_.request.step_start());
      seen |= masks_[row];
    }
    return seen;
  }

  // Turns the scores into weights, and leaves them 0 for the next tile.
  void weigh_scores(const Tile& tile, int start, Lookahead& ahead) {
    Strip key_scales;
    Strip value_scales;
    if constexpr (Codec::kPacked) codec_.load_scales(tile, key_scales, value_scales);
    for (int row = 0; row < rows_; ++row) {
      ahead.fetch();
      Strip strip = scores_[row];
      if constexpr (Codec::kPacked) multiply(strip, key_scales);
      if (problem_.softcap != 0) cap_logits(strip, shifts_[row], problem_.softcap);
      if (problem_.rare.alibi_slopes != nullptr) add_alibi(strip, row, start);
      fill_hidden(strip, masks_[row], -INFINITY);
      const float decay = softmax_[row].update(strip);
      if (decay != 1) scale_numerator(row, decay);
      if constexpr (Codec::kPacked) {
        multiply(strip, value_scales);
        fill_hidden(strip, masks_[row], 0);  // A hidden token's scale may be NaN.
      }
      scores_[row] = strip;
    }
    // In a loop of its own, since the processor overlaps two short chains better than a long one.
    for (int row = 0; row < rows_; ++row) {
      pack(scores_[row], weights_[row]);
      scores_[row] = {};
    }
  }

  THRUD_INLINE void add_alibi(Strip& logits, int row, int start) const {
    const RowPlace at = place_of(problem_, piece_, row);
    const int own = piece_.request.step_start() + at.token - piece_.request.first_token;
    add_distance_bias(logits, start - own, problem_.rare.alibi_slopes[at.head]);
  }

  void scale_numerator(int row, float factor) {
    for (int group = 0; group < value_groups_; ++group) {
      for (Floats& x : numerators_[group][row].at) x *= factor;
    }
  }

  // q' = R (q * gain). Returns q.offset, which the stored keys lack.
  float transform_query(Row& query) const {
    const Cache& cache = problem_.cache;
    const int64_t first = int64_t{piece_.head} * cache.head.key_dim;
    Floats shift{};
    for (int c = 0; cache.key_offset != nullptr && c < query.size; c += kLanes) {
      shift += query.vector(c) * load<Floats>(cache.key_offset + first + c);
    }
    query.combine<times>(cache.key_gain, piece_.head);
    query.resize(cache.stored.key_dim);
    query.rotate();
    return sum_of_lanes(shift);
  }

  void start_row(int row) {
    const RowPlace at = place_of(problem_, piece_, row);
    Row query(problem_.q, at.token, at.head);
    query.scale(problem_.scale);
    shifts_[row] = Codec::kPacked ? transform_query(query) : 0;
    query.scale(Codec::kCellValue * problem_.cache.keys.scale(piece_.head));
    query.resize(key_groups_ * kPanelSize);
    for (int group = 0; group < key_groups_; ++group) {
      pack(load<Strip>(query.at + int64_t{group} * kPanelSize), queries_[group][row]);
    }
    for (int group = 0; group < value_groups_; ++group) numerators_[group][row] = {};
    scores_[row] = {};
    softmax_[row] = {Floats{}, Softmax::kNoTop};
    visible_[row] = visible_to(problem_, piece_.request, at.token - piece_.request.first_token);
  }

  void finish_row(int row, const Partials& partials) {
    Row numerator(problem_.cache.stored.value_dim);
    for (int group = 0; group < value_groups_; ++group) {
      float columns[kPanelSize];
      store(columns, numerators_[group][row]);
      for (int c = 0; c < kPanelSize; ++c) {
        numerator.at[group * kPanelSize + c] = columns[Codec::column_of(c)];
      }
    }
    numerator.scale(Codec::kCellValue * problem_.cache.values.scale(piece_.head));
    if (format_info(problem_.cache.format).rotates_values()) numerator.unrotate();
    numerator.resize(problem_.cache.head.value_dim);
    numerator.combine<times>(problem_.cache.value_gain, piece_.head);
    const Denominator denominator{softmax_[row].top, sum_of_lanes(softmax_[row].sums),
                                  problem_.softcap == 0 ? shifts_[row] : 0};
    if (piece_.count == 1) {
      write_output(problem_, place_of(problem_, piece_, row), numerator, denominator);
    } else {
      write_partial(partials, piece_.partial_row(piece_.index) + row, numerator, denominator);
    }
  }

  Codec codec_;
  Panel<Cells> panel_;
  Operand<Cells> queries_[kMaxGroups][kRowTile];
  Strip scores_[kRowTile];
  Operand<Cells> weights_[kRowTile];
  Strip numerators_[kMaxGroups][kRowTile];
  Softmax softmax_[kRowTile];
  Visible visible_[kRowTile];
  BlockLines key_lines_;
  BlockLines value_lines_;
  uint64_t masks_[kRowTile];
  float shifts_[kRowTile];

  const AttentionProblem& problem_;
  const Piece& piece_;
  int rows_;
  int key_groups_;
  int value_groups_;
};

inline constexpr int64_t kScratchBytes = sizeof(PieceAttention<PlainCodec<Format::kBf16>>);

template <class Codec>
void attend_with(const AttentionProblem& problem, const Piece& piece, const Partials& partials,
                 void* scratch) {
  static_assert(sizeof(PieceAttention<Codec>) <= kScratchBytes);
  (new (scratch) PieceAttention<Codec>(problem, piece))->run(partials);
}

}  // namespace thrud::cpu::THRUD_SET

// The schedule that GPUs make for themselves, at sizes that no attention test could afford.
#include "core/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <map>
#include <numeric>
#include <optional>
#include <tuple>
#include <vector>

#include "plan/tile.h"
#include "support/fixture.h"
#include "support/random.h"

namespace thrud {
namespace {

using thrud_test::Random;

struct Batch {
  explicit Batch(Random& random);

  [[nodiscard]] AttentionShape shape() const {
    return {Format::kFp6,     problem.q.heads,  problem.cache.kv_heads, kHead128,
            problem.requests, problem.q.tokens, problem.batch_invariant};
  }

  std::vector<int32_t> lengths;
  std::vector<int32_t> starts = {0};
  AttentionProblem problem{};
  Schedule schedule{};
};

Batch::Batch(Random& random) {
  const int longest = random.pick({100, 5000, 200'000, kMaxLength});
  const int most_tokens = random.pick({1, 8, 300});
  const bool equal = random.one_in(3);
  problem.requests = random.size_up_to(40);
  for (int r = 0; r < problem.requests; ++r) {
    const bool repeat = equal && r > 0;
    lengths.push_back(repeat ? lengths[0] : random.size_up_to(longest) - 1);
    starts.push_back(starts.back() + (repeat ? starts[1] : random.size_up_to(most_tokens + 1) - 1));
  }
  problem.seq_lens = lengths.data();
  problem.q_starts = starts.data();
  problem.cache.kv_heads = random.size_up_to(8);
  problem.group = random.size_up_to(16);
  problem.q.heads = problem.group * problem.cache.kv_heads;
  problem.q.tokens = starts.back() + random.pick({0, 0, 5});
  problem.max_length = random.pick({longest, kMaxLength});
  problem.window = random.one_in(3) ? random.size_up_to(longest) : kMaxLength;
  problem.causal = !random.one_in(4);
  problem.batch_invariant = random.one_in(3);

  const int multiprocessors = random.pick({1, 2, 8, 20, 132});
  const int warpgroups = random.between(1, 4);
  schedule = {.workers = multiprocessors * warpgroups,
              .row_tile = kRowTiles[random.bits() % std::size(kRowTiles)],
              .min_rows = random.pick({1, 1, 9}),
              .max_rows = random.pick({INT_MAX, INT_MAX, 16}),
              .lead = static_cast<Cost>(random.between(0, 3)),
              .largest_team = warpgroups,
              .max_pieces = random.size_up_to(2 * multiprocessors),
              .max_partial_rows = 64 * multiprocessors,
              .full_teams = !problem.batch_invariant && random.one_in(3)};
  schedule = with_costs_that_fit(schedule, problem);
}

// The pieces of each (request, head, first row), in the order of their workers.
using Items = std::map<std::tuple<int, int, int>, std::vector<Piece>>;

Items deal_all(const Batch& batch) {
  Items items;
  for (int worker = 0; worker < batch.schedule.workers; ++worker) {
    Cursor cursor = start_worker(batch.problem, batch.schedule, worker);
    for (Piece piece{}; cursor.next(batch.problem, batch.schedule, piece);) {
      items[{piece.request.index, piece.head, piece.first_row}].push_back(piece);
    }
  }
  return items;
}

// The same by an even split, or nothing if that does not suit the batch.
std::optional<Items> split_evenly(const Batch& batch) {
  const AttentionProblem& problem = batch.problem;
  const EvenSplit split(batch.schedule, problem);
  Census census{};
  for (int request = 0; request < problem.requests; ++request) {
    const RequestWork work = plan_request(problem, batch.schedule, load_request(problem, request));
    census.add(split.census_of(problem, batch.schedule, work));
  }
  if (!split.suits(problem, census)) return std::nullopt;
  Items items;
  for (int team = 0; team < batch.schedule.workers / split.team(); ++team) {
    EvenSplit::Place place = split.place_of(team);
    const RequestWork first = plan_request(problem, batch.schedule, load_request(problem, 0));
    for (Piece piece{}; split.next(problem, batch.schedule, first, place, piece);) {
      items[{piece.request.index, piece.head, piece.first_row}].push_back(piece);
    }
  }
  return items;
}

void check_item(const Batch& batch, const std::vector<Piece>& pieces, int rows) {
  const Piece& first = pieces.front();
  int end = first.tiles.begin;
  for (int index = 0; index < std::ssize(pieces); ++index) {
    const Piece& piece = pieces[index];
    ASSERT_EQ(piece.index, index);
    ASSERT_EQ(piece.count, std::ssize(pieces));
    ASSERT_EQ(piece.rows, rows);
    ASSERT_EQ(piece.partial_row(index), first.partial_row(index));
    ASSERT_EQ(piece.tiles.begin, end) << "a gap or an overlap";
    ASSERT_GE(piece.tiles.end, end);
    end = piece.tiles.end;
  }
  ASSERT_LE(end, ceil_div(first.request.length, kTileTokens));
  for (const int row : {first.first_row, first.first_row + rows - 1}) {
    const Visible visible = visible_to(batch.problem, first.request, row / batch.problem.group);
    if (visible.begin >= visible.end) continue;
    ASSERT_LE(first.tiles.begin * kTileTokens, visible.begin);
    ASSERT_GE(end * kTileTokens, visible.end);
  }
}

void check_coverage(const Batch& batch, Items items) {
  const Schedule& schedule = batch.schedule;
  for (int request = 0; request < batch.problem.requests; ++request) {
    const int rows = (batch.starts[request + 1] - batch.starts[request]) * batch.problem.group;
    if (rows < schedule.min_rows || rows > schedule.max_rows) continue;
    for (int head = 0; head < batch.problem.cache.kv_heads; ++head) {
      for (int row = 0; row < rows; row += schedule.row_tile) {
        const auto item = items.extract({request, head, row});
        ASSERT_FALSE(item.empty()) << "request " << request << " head " << head << " row " << row;
        ASSERT_NO_FATAL_FAILURE(
            check_item(batch, item.mapped(), std::min(schedule.row_tile, rows - row)));
      }
    }
  }
  ASSERT_TRUE(items.empty()) << "work that no request asked for";
}

void check_partials(const Batch& batch, const Items& items) {
  std::vector<std::pair<int, int>> used;
  for (const auto& [key, pieces] : items) {
    if (pieces.size() == 1) continue;
    for (const Piece& piece : pieces) used.emplace_back(piece.partial_row(piece.index), piece.rows);
  }
  std::ranges::sort(used);
  int end = 0;
  for (const auto& [first, rows] : used) {
    ASSERT_GE(first, end) << "partials overlap";
    end = first + rows;
  }
  ASSERT_LE(end, partial_rows(batch.schedule, batch.shape()));
}

TEST(CoreSchedule, CoversEachTileOnceAndKeepsPartialsApart) {
  for (int draw = 0; draw < thrud_test::draws(1500); ++draw) {
    SCOPED_TRACE("draw " + std::to_string(draw));
    Random random(draw);
    const Batch batch(random);
    const Items items = deal_all(batch);
    ASSERT_NO_FATAL_FAILURE(check_coverage(batch, items));
    ASSERT_NO_FATAL_FAILURE(check_partials(batch, items));
  }
}

TEST(EvenSplit, CoversEachTileOnceAndKeepsPartialsApart) {
  const int draws = thrud_test::draws(3000);
  int suited = 0;
  for (int draw = 0; draw < draws; ++draw) {
    SCOPED_TRACE("draw " + std::to_string(draw));
    Random random(draw);
    const Batch batch(random);
    const std::optional<Items> items = split_evenly(batch);
    if (!items) continue;
    ++suited;
    ASSERT_NO_FATAL_FAILURE(check_coverage(batch, *items));
    ASSERT_NO_FATAL_FAILURE(check_partials(batch, *items));
  }
  EXPECT_GT(suited, draws / 10);
}

// Decoding with 24 query heads and 4 KV heads, on 132 multiprocessors with two warpgroups each.
bool suits_even_split(const std::vector<int32_t>& lengths) {
  Random random(0);
  Batch batch(random);
  const auto requests = static_cast<int>(lengths.size());
  batch.problem = {.cache = {.kv_heads = 4},
                   .q = {.tokens = requests, .heads = 24},
                   .seq_lens = lengths.data(),
                   .max_length = kMaxLength,
                   .requests = requests,
                   .tokens_each = 1,
                   .group = 6,
                   .window = kMaxLength};
  batch.schedule = {264, 8, 1, INT_MAX, 4, 2};
  return split_evenly(batch).has_value();
}

TEST(EvenSplit, SuitsOneRequestAndShortOrEqualOnes) {
  for (const int length : {0, 1, 1000, 8192, 1 << 20}) {
    EXPECT_TRUE(suits_even_split({length})) << length;
    EXPECT_TRUE(suits_even_split(std::vector(8, length))) << length;
    EXPECT_TRUE(suits_even_split(std::vector(64, length))) << length;
  }
  EXPECT_TRUE(suits_even_split({1000, 30, 500}));
}

TEST(EvenSplit, LeavesToTheScheduleWhatWouldIdleManyTeams) {
  EXPECT_FALSE(suits_even_split({100'000, 2000, 2000, 2000}));
  EXPECT_FALSE(suits_even_split(std::vector(20, 32'768)));
  EXPECT_FALSE(suits_even_split(std::vector(70, 32'768)));
}

TEST(CoreSchedule, HasNoWorkIfOverlappingRowsWouldOverflowItsSums) {
  Random random(0);
  Batch batch(random);
  constexpr int kRequests = 4096;
  batch.lengths.assign(kRequests, kMaxLength);
  batch.starts.resize(kRequests + 1);
  for (int r = 0; r <= kRequests; ++r) batch.starts[r] = r % 2 << 20;
  batch.problem = {.cache = {.kv_heads = 1},
                   .q = {.tokens = 1 << 20, .heads = 1},
                   .seq_lens = batch.lengths.data(),
                   .q_starts = batch.starts.data(),
                   .max_length = kMaxLength,
                   .requests = kRequests,
                   .group = 1,
                   .window = kMaxLength};
  batch.schedule = with_costs_that_fit({4, 8, 1, INT_MAX, 2, 1}, batch.problem);
  EXPECT_TRUE(deal_all(batch).empty());
}

TEST(CoreSchedule, DividesByMultiplying) {
  Random random(0);
  for (int draw = 0; draw < 20'000; ++draw) {
    const int by = random.size_up_to(1 << 30);
    const int multiple = random.size_up_to(INT_MAX / by) * by;
    for (const int x : {0, by - 1, by, multiple - 1, multiple, INT_MAX}) {
      ASSERT_EQ(x / Divisor(by), x / by) << x << " / " << by;
    }
  }
}

TEST(CoreSchedule, MembersOfATeamShareItsTilesEvenly) {
  for (int team = 1; team <= 4; ++team) {
    for (const int size : {0, 1, 2, 3, 5, 64, 1 << 24}) {
      EXPECT_EQ(teams_in(size, team), size / team);
      int end = 7;
      for (int member = 0; member < team; ++member) {
        const Range part = member_tiles({7, 7 + size}, team, member);
        EXPECT_EQ(part.begin, end);
        EXPECT_LE(part.size(), ceil_div(size, team));
        EXPECT_EQ(part.size() > 0, member < size) << "the idle members come last";
        end = part.end;
      }
      EXPECT_EQ(end, 7 + size);
    }
  }
}

TEST(CoreSchedule, SharesARaggedBatchEvenly) {
  Random random(0);
  Batch batch(random);
  batch.lengths = {200'000, 100, 3000, 40'000};
  batch.starts = {0, 1, 2, 3, 4};
  batch.problem = {.cache = {.kv_heads = 4},
                   .q = {.tokens = 4, .heads = 24},
                   .seq_lens = batch.lengths.data(),
                   .q_starts = batch.starts.data(),
                   .max_length = kMaxLength,
                   .requests = 4,
                   .group = 6,
                   .window = kMaxLength};
  batch.schedule = {264, 8, 1, INT_MAX, 2, 1};
  std::vector<int> tiles(batch.schedule.workers);
  int total = 0;
  for (const auto& [key, pieces] : deal_all(batch)) {
    for (const Piece& piece : pieces) {
      tiles.at(piece.first_worker + piece.index) += piece.tiles.size();
      total += piece.tiles.size();
    }
  }
  EXPECT_LE(std::ranges::max(tiles), 1.05 * total / batch.schedule.workers);
}

// A worker may pass its run by half of its first piece and half of its last.
TEST(CoreSchedule, DealsBatchInvariantPiecesByTheirMiddles) {
  for (int draw = 0; draw < thrud_test::draws(500); ++draw) {
    SCOPED_TRACE("draw " + std::to_string(draw));
    Random random(draw);
    Batch batch(random);
    batch.problem.batch_invariant = true;
    const Schedule schedule = with_costs_that_fit(batch.schedule, batch.problem);
    for (int worker = 0; worker < schedule.workers; ++worker) {
      Cursor cursor = start_worker(batch.problem, schedule, worker);
      std::vector<int64_t> costs;
      for (Piece piece{}; cursor.next(batch.problem, schedule, piece);) {
        const RequestWork work = plan_request(batch.problem, schedule, piece.request);
        costs.push_back(cursor.dealt().lead + work.span(schedule));
      }
      if (costs.empty()) continue;
      ASSERT_LE(std::reduce(costs.begin(), costs.end()),
                cursor.dealt().run + (costs.front() + costs.back()) / 2);
    }
  }
}

// One request of 128K beside 31 of 2K, with 8 query tokens each. An even run would be 72, and the
// long request's pieces cost 69.
TEST(CoreSchedule, GivesNoWorkerTwoOfTheLongestInvariantPiecesIfOneWillDo) {
  Random random(0);
  Batch batch(random);
  batch.lengths.assign(32, 2048);
  batch.lengths[0] = 131'072;
  batch.problem = {.cache = {.kv_heads = 4},
                   .q = {.tokens = 32 * 8, .heads = 24},
                   .seq_lens = batch.lengths.data(),
                   .max_length = kMaxLength,
                   .requests = 32,
                   .tokens_each = 8,
                   .group = 6,
                   .window = kMaxLength};
  batch.problem.batch_invariant = true;
  for (const int workers : {264, 528}) {
    batch.schedule = {workers, 48, 1, INT_MAX, 6, 2, 33, 64 * 132};
    for (int worker = 0; worker < workers; ++worker) {
      Cursor cursor = start_worker(batch.problem, batch.schedule, worker);
      int long_pieces = 0;
      for (Piece piece{}; cursor.next(batch.problem, batch.schedule, piece);) {
        long_pieces += piece.request.index == 0 ? 1 : 0;
      }
      ASSERT_EQ(long_pieces, worker < 4 * 33 ? 1 : 0) << "worker " << worker << " of " << workers;
    }
  }
}

}  // namespace
}  // namespace thrud

#include "plan/attention_plan.h"

#include <algorithm>
#include <climits>

#include "core/error.h"
#include "plan/workspace.h"

namespace thrud {
namespace {

// What a batch-invariant request may spread over, for each multiprocessor. Heads narrower than
// kWideHeadDim get twice that. Changing any of these changes such a request's bits.
constexpr int kInvariantPiecesPerSm = 1;
constexpr int kInvariantRowsPerSm = 64;
constexpr int kWideHeadDim = 256;

// The build must have the code, and the platform whose tiles are used must ask for it.
bool has_wide_kernels(const Gpu& gpu) {
  return gpu.wgmma && gpu.platform.backend == platform::Backend::kWgmma;
}

bool has_chunk_kernel(const Gpu& gpu, const AttentionShape& shape) {
  return has_wide_kernels(gpu) && instance_for(shape).complete();
}

platform::Crowd crowd_of(const Gpu& gpu, const AttentionShape& shape) {
  using enum platform::Crowd;
  // A batch-invariant item is in several pieces even when it is short.
  const int64_t pieces = int64_t{shape.requests} * shape.kv_heads * (shape.batch_invariant ? 8 : 1);
  if (pieces > int64_t{2} * gpu.sm_count) return kManyForEachSm;
  if (pieces > gpu.sm_count) return kTwoForEachSm;
  return shape.requests > 1 || shape.rare_masks ? kBatch : kOneRequest;
}

platform::Occupancy occupancy_of(const Gpu& gpu, const AttentionShape& shape, int rows) {
  const int widest = has_wide_kernels(gpu) ? INT_MAX : kWidestMmaSyncTile;
  // Tiles give the same bits only if they have the same back end.
  const int narrowest = shape.batch_invariant && gpu.wgmma ? kNarrowestWgmmaTile : 0;
  const TileShape tile{instance_for(shape), rows, gpu.rings};
  if (rows > widest || rows < narrowest || !tile.is_compiled()) return {0, 0};
  return platform::occupancy(gpu.platform, tile, crowd_of(gpu, shape));
}

int cheapest_tile(const Gpu& gpu, const AttentionShape& shape, int rows) {
  const platform::Tuning& tuning = gpu.platform.tuning;
  int best = 0;
  int64_t best_cost = INT64_MAX;
  for (const int tile : kRowTiles) {
    const int64_t cost = int64_t{ceil_div(rows, tile)} * (tile + tuning.overhead_rows);
    if (cost < best_cost && occupancy_of(gpu, shape, tile).warpgroups > 0) {
      best = tile;
      best_cost = cost;
    }
  }
  if (best == 0) {
    fail(Fault::kUnsupported, "this GPU has too little shared memory (",
         gpu.platform.shared_per_block, " bytes a block) for ", format_info(shape.format).name,
         " at ", head_name(shape.head));
  }
  return best;
}

// Whether requests of this many rows should take the long-chunk kernel with their contexts cut. It
// is slow to start and to end, which only a batch hides when the contexts are short.
bool prefers_cut_chunks(const Gpu& gpu, const AttentionShape& shape, int rows) {
  const platform::Tuning& tuning = gpu.platform.tuning;
  const int least =
      format_info(shape.format).packed ? tuning.packed_chunk_rows : tuning.plain_chunk_rows;
  const int64_t items = int64_t{shape.tokens} * shape.q_heads / rows;
  return !shape.batch_invariant && rows >= least && rows <= kChunkRows &&
         items * tuning.sms_per_cut_chunk >= gpu.sm_count;
}

// Enough for each lane to have all its loads in flight at once, and few enough to leave registers
// for the kernels before and after. Without full teams a whole item may be left to one block.
int merge_threads(const TileShape& tile, const Schedule& schedule) {
  constexpr int kChannelsOfALane = 24;
  const int blocks_on_an_sm = schedule.full_teams ? 1 : schedule.largest_team;
  const int wanted = tile.rows * tile.instance.output_dim() / (kChannelsOfALane * blocks_on_an_sm);
  if (schedule.full_teams && 4 * wanted <= 3 * kWarpgroupThreads) return kWarpgroupThreads / 2;
  return (wanted > kWarpgroupThreads ? 2 : 1) * kWarpgroupThreads;
}

// The merge's blocks for each batch-invariant item. Starting one takes longer than a few rows take
// to merge, but in a small batch one long request may have most of the pieces.
int invariant_merge_blocks(const Gpu& gpu, const AttentionShape& shape, int threads) {
  constexpr int kFewChannels = 2048;
  constexpr int kItemsOfASmallBatch = 256;
  const int items = std::max(shape.requests * shape.kv_heads, 1);
  const int64_t channels = int64_t{shape.tokens} * shape.q_heads * shape.head.value_dim / items;
  const bool is_light = channels <= kFewChannels;
  const int on_an_sm = is_light || shape.requests == 1 ? 1 : 4 * kWarpgroupThreads / threads;
  const int least = is_light ? 4 : 8;
  return std::max(on_an_sm * gpu.sm_count / items, items <= kItemsOfASmallBatch ? least : 1);
}

// Whether items are so few that full teams suit any lengths. Knowing that here lets the merge have
// a block for each multiprocessor rather than each warpgroup, and fewer blocks start sooner.
bool wants_full_teams(const Gpu& gpu, const AttentionShape& shape) {
  const int64_t items = int64_t{shape.requests} * shape.kv_heads;
  return !shape.batch_invariant && items * (shape.requests > 1 ? 2 : 1) <= gpu.sm_count;
}

// `members` are those of a multiprocessor's largest team.
Schedule schedule_of(const Gpu& gpu, const AttentionShape& shape, int tile, int members) {
  const platform::Tuning& tuning = gpu.platform.tuning;
  const int spread = gpu.sm_count * (instance_for(shape).output_dim() < kWideHeadDim ? 2 : 1);
  return {.workers = gpu.sm_count * members,
          .row_tile = tile,
          .min_rows = 1,
          .max_rows = INT_MAX,
          .lead = static_cast<Cost>(tuning.lead + tile / tuning.rows_per_lead),
          .largest_team = members,
          .max_pieces = std::max(kInvariantPiecesPerSm * spread / shape.kv_heads, 1),
          .max_partial_rows = kInvariantRowsPerSm * spread};
}

TileLaunch launch_of_chunks(const Gpu& gpu, const AttentionShape& shape) {
  TileLaunch launch{};
  launch.schedule = schedule_of(gpu, shape, kChunkRows, 1);
  launch.reads_once = true;
  launch.merge_threads = 2 * kWarpgroupThreads;
  launch.merge_blocks = 3;  // All that a multiprocessor holds.
  return launch;
}

// `rows` are those that a request is expected to have at most.
TileLaunch launch_of(const Gpu& gpu, const AttentionShape& shape, int tile, int rows) {
  if (tile == kChunkRows) return launch_of_chunks(gpu, shape);
  const platform::Occupancy occupancy = occupancy_of(gpu, shape, tile);
  const TileShape tile_shape{instance_for(shape), tile, gpu.rings};
  Schedule schedule = schedule_of(gpu, shape, tile, occupancy.warpgroups);
  schedule.full_teams = rows <= tile && wants_full_teams(gpu, shape);
  const int threads = merge_threads(tile_shape, schedule);
  const bool merge_fits_beside = occupancy.warpgroups < tile_shape.most_warpgroups();
  return {.schedule = schedule,
          .split = {},
          .tiles_in_flight = occupancy.tiles_in_flight,
          .warpgroup_bytes = tile_shape.bytes(occupancy.tiles_in_flight),
          .shared_bytes = platform::shared_bytes(gpu.platform, tile_shape, occupancy),
          .reads_once = rows <= tile,
          .clears_unowned_rows = false,
          .merge_finds_jobs = schedule.full_teams || merge_fits_beside,
          .merge_threads = threads,
          .merge_blocks = shape.batch_invariant ? invariant_merge_blocks(gpu, shape, threads) : 1};
}

// The tokens of the longest request, and a guess at those of the others.
struct Guess {
  int longest;
  int others;
};

Guess guess_tokens(const AttentionShape& shape, bool equal_requests, int max_q_len) {
  const int requests = std::max(shape.requests, 1);
  const int mean = std::max(ceil_div(shape.tokens, requests), 1);
  if (equal_requests) return {mean, mean};
  const int longest =
      std::max(max_q_len > 0 ? std::min(max_q_len, shape.tokens) : shape.tokens - requests + 1, 1);
  if (requests == 1 || longest <= mean) return {longest, longest};
  return {longest, std::max(ceil_div(shape.tokens - longest, requests - 1), 1)};
}

}  // namespace

Plan plan_attention(const Gpu& gpu, const AttentionShape& shape, bool equal_requests, int max_q_len,
                    bool has_tree) {
  const int group = shape.q_heads / shape.kv_heads;
  const Guess guess = guess_tokens(shape, equal_requests, max_q_len);
  Plan plan{};

  // A batch-invariant request must reach the same kernel whatever the hint.
  const int chunk_rows =
      std::max(gpu.platform.tuning.chunk_rows_per_sm * gpu.sm_count / shape.kv_heads, kChunkRows);
  const int most_tokens = shape.batch_invariant && !equal_requests ? shape.tokens : guess.longest;
  const bool may_chunk = has_chunk_kernel(gpu, shape) && !has_tree && shape.requests > 0;
  if (may_chunk && most_tokens * group >= chunk_rows) {
    plan.chunk_min_rows = chunk_rows;
    if (equal_requests) return plan;
  }

  // Beside a prompt, decode rows get a tile of their own size.
  const int wide = may_chunk && prefers_cut_chunks(gpu, shape, guess.longest * group)
                       ? kChunkRows
                       : cheapest_tile(gpu, shape, guess.longest * group);
  if ((guess.longest * group > wide || wide == kChunkRows) && guess.others < guess.longest) {
    const int rows = guess.others * group <= kWidestMmaSyncTile ? guess.others * group : group;
    const int narrow = cheapest_tile(gpu, shape, rows);
    if (narrow < wide) {
      plan.tiles[plan.tile_count] = launch_of(gpu, shape, narrow, narrow);
      plan.tiles[plan.tile_count++].schedule.max_rows = narrow;
    }
  }
  TileLaunch rest = launch_of(gpu, shape, wide, guess.longest * group);
  if (plan.tile_count > 0) rest.schedule.min_rows = plan.tiles[0].schedule.max_rows + 1;
  if (plan.chunk_min_rows > 0) rest.schedule.max_rows = plan.chunk_min_rows - 1;
  plan.tiles[plan.tile_count++] = rest;
  plan.tiles[0].clears_unowned_rows = !equal_requests || shape.requests == 0;
  return plan;
}

// A general instance has no tile or warpgroup that the lean one of its shape lacks, so the size
// does not depend on the masks. It is that for the most warpgroups, whatever the batch.
int64_t workspace_bytes(const Gpu& gpu, const AttentionShape& shape) {
  cheapest_tile(gpu, shape, 1);  // Refuses a head that does not fit, before anything is appended.
  int64_t bytes = 0;
  if (has_chunk_kernel(gpu, shape) && !shape.batch_invariant) {
    bytes = workspace_layout(launch_of_chunks(gpu, shape).schedule, shape).bytes;
  }
  for (const int tile : kRowTiles) {
    if (occupancy_of(gpu, shape, tile).warpgroups == 0) continue;
    const Schedule schedule =
        schedule_of(gpu, shape, tile, TileShape{instance_for(shape), tile}.most_warpgroups());
    const WorkspaceLayout layout = workspace_layout(schedule, shape);
    if (layout.rows > INT_MAX) {
      fail(Fault::kUnsupported, "a batch-invariant call of ", shape.requests,
           " requests would need over 2^31 rows of workspace");
    }
    bytes = std::max(bytes, layout.bytes);
  }
  return bytes;
}

}  // namespace thrud

// The choice of kernels for every listed GPU, which needs none of them.
#include <gtest/gtest.h>
#include <thrud/thrud.h>

#include <climits>

#include "plan/attention_plan.h"
#include "plan/workspace.h"
#include "support/random.h"

namespace thrud {
namespace {

Gpu gpu_of(const platform::Platform& platform, int sm_count) {
  return {platform, sm_count, platform.backend == platform::Backend::kWgmma};
}

// The one refusal: a tile of 16-bit keys and one of values take 128 KB at d512.
bool is_too_wide(const platform::Platform& platform, const Instance& instance) {
  return instance.head == kHead512 && format_info(instance.format).sixteen_bit() &&
         platform.shared_per_block < 128 << 10;
}

std::vector<Instance> every_instance() {
  std::vector<Instance> instances;
  for (int id = 0; id < kFormatCount; ++id) {
    const auto format = static_cast<Format>(id);
    for (const Kind kind : {Kind::kLean, Kind::kGeneral}) {
      for (const HeadShape head : shapes_of(format, kind))
        instances.push_back({format, head, kind});
    }
  }
  return instances;
}

void check_fit(const platform::Platform& platform, const TileShape& tile,
               platform::Crowd crowd = platform::Crowd::kBatch) {
  SCOPED_TRACE(testing::Message() << platform.name << ' ' << format_info(tile.instance.format).name
                                  << ' ' << head_name(tile.instance.head) << ", " << tile.rows
                                  << " rows");
  const auto [warpgroups, tiles] = platform::occupancy(platform, tile, crowd);
  ASSERT_TRUE(warpgroups > 0 || tile.rows > kRowTiles[0] || is_too_wide(platform, tile.instance))
      << "no tile fits";
  if (warpgroups == 0) return;
  const int bytes = platform::shared_bytes(platform, tile, {warpgroups, tiles});
  EXPECT_GE(bytes, warpgroups * tile.bytes(tiles));
  EXPECT_LE(bytes, platform.shared_per_block);
  EXPECT_GT(2 * (bytes + 1024), platform.shared_per_sm) << "a second block fits";
  EXPECT_LE(warpgroups, tile.most_warpgroups());
  EXPECT_GE(tiles, 1);
  EXPECT_LE(tiles, kMostTilesInFlight);
}

TEST(Platform, TilesFitInSharedMemory) {
  for (const platform::Platform& platform : platform::known()) {
    for (const Instance& instance : every_instance()) {
      for (const int rows : kRowTiles) {
        // Code with rings can be given any GPU's tiles.
        check_fit(platform, {instance, rows, true}, platform::Crowd::kOneRequest);
        check_fit(platform, {instance, rows, false}, platform::Crowd::kManyForEachSm);
      }
    }
  }
}

TEST(Platform, BoardsTakeMoreWarpgroupsThanLargeGpusWithTheSameMemory) {
  const auto warpgroups = [](const char* name) {
    const TileShape tile{{Format::kFp6, kHead256, Kind::kLean}, 8};
    return platform::occupancy(*platform::find(name), tile, platform::Crowd::kBatch).warpgroups;
  };
  EXPECT_GT(warpgroups("orin"), warpgroups("a100"));
  EXPECT_GT(warpgroups("thor"), warpgroups("b200"));
  EXPECT_GT(warpgroups("spark"), warpgroups("rtx50"));
}

TEST(Platform, ThorIsTheSameUnderBothOfItsNumbers) {
  const platform::Platform old = platform::for_device(101, 0, 0);
  const platform::Platform current = platform::for_device(110, 0, 0);
  EXPECT_EQ(old.name, "thor");
  EXPECT_EQ(current.name, "thor");
  EXPECT_EQ(old.shared_per_block, current.shared_per_block);
  EXPECT_EQ(old.tuning.bytes_for_two, current.tuning.bytes_for_two);
}

TEST(Platform, IsFoundByNameOrCapabilityAndOtherwiseDerived) {
  for (const platform::Platform& platform : platform::known()) {
    EXPECT_EQ(platform::find(platform.name)->name, platform.name);
    EXPECT_EQ(platform::for_device(platform.capability, 0, 0).name, platform.name);
  }
  EXPECT_EQ(platform::find("abacus"), nullptr);
  const platform::Platform unlisted = platform::for_device(990, 80 << 10, 81 << 10);
  EXPECT_EQ(unlisted.shared_per_block, 80 << 10);
  check_fit(unlisted, {{Format::kBf16, kHead256, Kind::kLean}, 8});
}

int launches_that_take(const Plan& plan, int rows) {
  int count = plan.chunk_min_rows > 0 && rows >= plan.chunk_min_rows ? 1 : 0;
  for (int i = 0; i < plan.tile_count; ++i) {
    const Schedule& schedule = plan.tiles[i].schedule;
    if (rows >= schedule.min_rows && rows <= schedule.max_rows) ++count;
  }
  return count;
}

// The merge jobs, the outputs and their headers each have room, and all end within the size.
void check_workspace(const Gpu& gpu, const AttentionShape& shape, const Schedule& schedule) {
  const WorkspaceLayout layout = workspace_layout(schedule, shape);
  const int64_t rows = partial_rows(schedule, shape);
  ASSERT_GE(layout.outputs_at, schedule.workers * int64_t{sizeof(MergeJob)});
  ASSERT_EQ(layout.outputs_at % 16, 0);
  ASSERT_GE(layout.headers_at, layout.outputs_at + rows * instance_for(shape).output_dim() * 2);
  AttentionShape declared = shape;  // A caller does not declare its masks.
  declared.rare_masks = false;
  ASSERT_GE(workspace_bytes(gpu, declared), layout.headers_at + rows * 16);
}

TEST(Plan, GivesEachRequestToOneLaunchWithinTheWorkspace) {
  const std::vector<Instance> instances = every_instance();
  for (int draw = 0; draw < 5000; ++draw) {
    SCOPED_TRACE("draw " + std::to_string(draw));
    thrud_test::Random random(draw);
    const Gpu gpu =
        gpu_of(platform::known()[draw % platform::known().size()], random.pick({1, 8, 20, 132}));
    const int kv_heads = random.size_up_to(32);
    const int group = random.size_up_to(64);
    const int requests = random.size_up_to(512);
    const bool equal = random.one_in(2);
    const int tokens = equal ? requests * random.size_up_to(300) : random.size_up_to(9000);
    const Instance instance = instances[random.between(0, static_cast<int>(instances.size()) - 1)];
    if (is_too_wide(gpu.platform, instance)) continue;
    const AttentionShape shape{instance.format,  kv_heads * group,  kv_heads,
                               instance.head,    requests,          tokens,
                               random.one_in(3), instance.general()};
    const Plan plan =
        plan_attention(gpu, shape, equal, random.pick({0, random.size_up_to(tokens), INT_MAX}));
    for (int probe = 0; probe < 20; ++probe) {
      const int rows = group * (equal ? tokens / requests : random.size_up_to(tokens));
      ASSERT_EQ(launches_that_take(plan, rows), 1) << rows << " rows";
    }
    for (int i = 0; i < plan.tile_count; ++i) {
      ASSERT_NO_FATAL_FAILURE(check_workspace(gpu, shape, plan.tiles[i].schedule));
    }
  }
}

TEST(Plan, HopperUnpacksOnceForABatchOfManyRows) {
  const auto cuts_chunks = [](const char* name, const AttentionShape& shape, bool tree = false) {
    const Plan plan = plan_attention(gpu_of(*platform::find(name), 132), shape, true, 0, tree);
    return plan.tiles[0].schedule.row_tile == kChunkRows;
  };
  for (int rows = 1; rows <= kChunkRows; ++rows) {
    const AttentionShape packed{Format::kFp6, 8, 8, kHead128, 8, 8 * rows, false};
    EXPECT_EQ(cuts_chunks("hopper", packed), rows > 96);
    EXPECT_EQ(cuts_chunks("hopper", {Format::kFp8, 8, 8, kHead128, 8, 8 * rows, false}), rows > 64);
    EXPECT_FALSE(cuts_chunks("hopper", {Format::kFp6, 8, 8, kHead128, 1, rows, false}));
    EXPECT_FALSE(cuts_chunks("hopper", {Format::kFp6, 8, 8, kHead128, 8, 8 * rows, true}));
    EXPECT_FALSE(cuts_chunks("hopper", packed, true));
    EXPECT_FALSE(cuts_chunks("thor", packed));
  }
}

TEST(Plan, FewItemsAreMergedByABlockForEachMultiprocessor) {
  const auto jobs = [](int requests, int tokens_each, bool invariant = false) {
    const AttentionShape shape{Format::kFp6,           32,       8, kHead128, requests,
                               requests * tokens_each, invariant};
    const Gpu gpu = gpu_of(*platform::find("hopper"), 132);
    return plan_attention(gpu, shape, true, 0, false).tiles[0].merge_jobs();
  };
  EXPECT_EQ(jobs(1, 1), 132);
  EXPECT_EQ(jobs(8, 8), 132);
  EXPECT_GT(jobs(9, 1), 132);
  EXPECT_GT(jobs(1, 100), 132) << "several row tiles";
  EXPECT_GT(jobs(1, 1, true), 132);
}

TEST(Plan, PackedHeadsOf96AreLeanOnlyWhereThatIsCompiled) {
  const AttentionShape prompt{Format::kFp6, 32, 4, kHead96, 1, 4096, false};
  EXPECT_FALSE(instance_for(prompt).general());
  EXPECT_EQ(
      plan_attention(gpu_of(*platform::find("hopper"), 132), prompt, true, 0, false).chunk_min_rows,
      0);
  EXPECT_TRUE(instance_for(Format::kFp8, kHead96, false).general());

  Cache cache{};
  cache.format = Format::kFp6;
  cache.head = kHead96;
  EXPECT_TRUE(instance_for(cache).general());
}

TEST(Plan, WorkspaceOfAFullBatchIsAtMost64MiB) {
  for (const platform::Platform& platform : platform::known()) {
    for (int format = 0; format < kFormatCount; ++format) {
      const AttentionShape shape{static_cast<Format>(format), 24, 4, kHead256, 256, 256 * 8, false};
      EXPECT_LE(workspace_bytes(gpu_of(platform, 192), shape), 64 << 20) << platform.name;
    }
  }
}

}  // namespace
}  // namespace thrud

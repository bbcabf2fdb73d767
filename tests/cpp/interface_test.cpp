// The questions that the library answers, the rules for its structs, and its smaller calls' errors.
#include <cmath>
#include <cstddef>
#include <cstring>
#include <thread>

#include "support/fixture.h"
#include "support/gpu.h"

namespace thrud_test {
namespace {

TEST(Interface, VersionIsTheHeaders) { EXPECT_STREQ(thrud_version(), THRUD_VERSION); }

TEST(Interface, FormatsKeepTheirIdsNamesAndSizes) {
  const std::pair<const char*, int> formats[] = {{"bf16", 512}, {"fp16", 512}, {"fp8", 256},
                                                 {"fp6", 196},  {"k6v4", 164}, {"int4", 132}};
  ASSERT_EQ(thrud_format_count(), std::ssize(formats));
  for (thrud_format format = 0; format < thrud_format_count(); ++format) {
    EXPECT_STREQ(thrud_format_name(format), formats[format].first);
    EXPECT_EQ(thrud_format_is_packed(format), format >= THRUD_FORMAT_FP6);
    const CacheSpec spec{.format = format, .page_size = 48, .kv_heads = 5};
    EXPECT_EQ(spec.page_bytes(), 48 * 5 * formats[format].second);
  }
  for (const thrud_format unknown : {-1, thrud_format_count()}) {
    EXPECT_EQ(thrud_format_name(unknown), nullptr);
    EXPECT_EQ(thrud_format_is_packed(unknown), 0);
  }
}

TEST(Interface, ServedHeadDimsAreThoseListed) {
  for (thrud_format format = 0; format < thrud_format_count(); ++format) {
    std::vector<int> listed;
    while (const int dim = thrud_format_head_dim(format, static_cast<int>(listed.size()))) {
      listed.push_back(dim);
    }
    std::vector<int> served;
    for (int dim = -1; dim <= 1024; ++dim) {
      const thrud_layer layer{sizeof layer, format, 8, 2, dim};
      const thrud_layer for_values{sizeof layer, format, 8, 2, 128, dim};
      if (thrud_check_layer(&layer) == THRUD_OK) served.push_back(dim);
      EXPECT_EQ(thrud_check_layer(&for_values), dim == 0 ? THRUD_OK : thrud_check_layer(&layer));
    }
    EXPECT_EQ(listed, (std::vector{32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 240,
                                   256, 512}));
    EXPECT_EQ(served, listed);
    EXPECT_EQ(thrud_format_head_dim(format, -1), 0);
  }
  EXPECT_EQ(thrud_format_head_dim(thrud_format_count(), 0), 0);
}

TEST(Interface, UnservedLayerIsToldItsLimit) {
  const auto check = [](int32_t thrud_layer::* field, int32_t value) {
    thrud_layer layer{sizeof layer, THRUD_FORMAT_FP6, 8, 2, 128, 128, 32};
    layer.*field = value;
    return thrud_check_layer(&layer);
  };
  for (const auto optional :
       {&thrud_layer::q_heads, &thrud_layer::v_head_dim, &thrud_layer::page_size}) {
    EXPECT_EQ(check(optional, 0), THRUD_OK);
  }
  EXPECT_TRUE(refused(check(&thrud_layer::format, 99), "format 99 is not known"));
  EXPECT_TRUE(refused(check(&thrud_layer::head_dim, 72), "head_dim 72 is not supported"));
  EXPECT_TRUE(refused(check(&thrud_layer::v_head_dim, 576), "v_head_dim 576 is not supported"));
  EXPECT_TRUE(refused(check(&thrud_layer::q_heads, 7), "not a multiple of kv_heads 2"));
  EXPECT_TRUE(refused(check(&thrud_layer::kv_heads, 0), "kv_heads is 0"));
  EXPECT_TRUE(refused(check(&thrud_layer::page_size, 24), "page_size 24"));
  EXPECT_TRUE(refused(thrud_check_layer(nullptr), "layer is null"));
}

TEST(Interface, PlatformsAreListedByCapability) {
  EXPECT_STREQ(thrud_platform_name(2), "orin");
  EXPECT_EQ(thrud_platform_capability(2), 87);
  EXPECT_STREQ(thrud_platform_backend(2), "mma.sync");
  EXPECT_STREQ(thrud_platform_backend(4), "wgmma");
  for (int row = 1; row < thrud_platform_count(); ++row) {
    EXPECT_LT(thrud_platform_capability(row - 1), thrud_platform_capability(row));
  }
  for (const int32_t unknown : {-1, thrud_platform_count()}) {
    EXPECT_EQ(thrud_platform_backend(unknown), nullptr);
    EXPECT_EQ(thrud_platform_name(unknown), nullptr);
    EXPECT_EQ(thrud_platform_capability(unknown), 0);
  }
}

TEST(Interface, StructsKeepTheirSizes) {
  EXPECT_EQ(sizeof(thrud_context), 64);
  EXPECT_EQ(sizeof(thrud_layer), 32);
  EXPECT_EQ(sizeof(thrud_tensor), 48);
  EXPECT_EQ(sizeof(thrud_cache), 144);
  EXPECT_EQ(sizeof(thrud_attention_args), 184);
  EXPECT_EQ(sizeof(thrud_attention_shape), 48);
  EXPECT_EQ(sizeof(thrud_merge_args), 56);
  EXPECT_EQ(sizeof(thrud_calibration_sums), 40);
}

TEST(Interface, NewerStructIsAcceptedWhileItsTailIsZero) {
  struct {
    thrud_context known;
    int64_t newer;
  } context = {};
  context.known.struct_size = sizeof context;
  EXPECT_EQ(thrud_check_context(&context.known), THRUD_OK);
  context.newer = int64_t{1} << 60;
  EXPECT_EQ(thrud_check_context(&context.known), THRUD_UNSUPPORTED);
  EXPECT_TRUE(refused(thrud_check_context(&context.known), "does not know"));
}

TEST(Interface, OlderStructIsReadAndWrittenOnlyUpToItsSize) {
  thrud_context context = THRUD_INIT(thrud_context);
  context.platform = "abacus";
  context.struct_size = offsetof(thrud_context, platform);
  EXPECT_EQ(thrud_check_context(&context), THRUD_OK);

  const float number = 1;
  const Memory memory({}, 16 * int64_t{512});
  thrud_cache cache = {offsetof(thrud_cache, k_scale), THRUD_FORMAT_BF16, 1, 16, 1, 128};
  cache.k_scale = &number;
  EXPECT_EQ(thrud_cache_bind(&cache, memory.data(), 0), THRUD_OK);
  EXPECT_EQ(cache.struct_size, offsetof(thrud_cache, k_scale));
  EXPECT_EQ(cache.k_scale, &number);
}

TEST(Interface, ImpossibleStructSizesAreRefused) {
  EXPECT_TRUE(refused(thrud_check_context(nullptr), "context is null"));
  for (const uint32_t size : {0U, 4U, 61U, UINT32_MAX}) {
    const thrud_context context = {size};
    EXPECT_TRUE(refused(thrud_check_context(&context), "struct_size is " + std::to_string(size)));
  }
}

TEST(Interface, EachThreadHasItsOwnLastError) {
  const thrud_status status = thrud_check_context(nullptr);
  std::thread([] {
    EXPECT_STREQ(thrud_last_error(), "");
    EXPECT_TRUE(refused(thrud_page_bytes(0, 16, 1, 64, nullptr), "bytes is null"));
  }).join();
  EXPECT_TRUE(refused(status, "context is null"));
}

TEST(Interface, CudaIsRefusedWhereItCannotRun) {
  if (gpu::present()) GTEST_SKIP() << "there is a GPU";
  const thrud_context context = {sizeof context, THRUD_DEVICE_CUDA};
  const bool cpu_only = *thrud_cuda_architectures() == '\0';
  EXPECT_TRUE(refused(thrud_check_context(&context), cpu_only ? "THRUD_CUDA_ARCHS" : "CUDA"));
}

TEST(Interface, BindRefusesBadMemoryAndLeavesTheStruct) {
  const Memory memory({}, 64);
  thrud_cache cache = {sizeof cache, THRUD_FORMAT_FP6, 2, 16, 1, 128};
  EXPECT_TRUE(refused(thrud_cache_bind(&cache, nullptr, 0), "data is null"));
  EXPECT_TRUE(refused(thrud_cache_bind(&cache, memory.data() + 4, 0), "aligned to 16"));
  EXPECT_TRUE(refused(thrud_cache_bind(&cache, memory.data(), 3120), "a page takes 3136"));
  EXPECT_TRUE(refused(thrud_cache_bind(&cache, memory.data(), 3140), "aligned to 16"));
  EXPECT_EQ(cache.k, nullptr);
}

TEST(Interface, ShapesPastTheLimitsAreRefused) {
  const thrud_context context = THRUD_INIT(thrud_context);
  const auto size_of = [&](int q_heads, int head_dim, int requests, int64_t tokens) {
    const thrud_attention_shape shape = {sizeof shape, 0, q_heads, 2, head_dim, requests, tokens};
    int64_t bytes = 0;
    return thrud_attention_workspace_size(&context, &shape, &bytes);
  };
  EXPECT_TRUE(refused(size_of(7, 128, 1, 1), "q_heads 7 is not a multiple of kv_heads 2"));
  EXPECT_TRUE(refused(size_of(8, 576, 1, 1), "head_dim 576"));
  EXPECT_TRUE(refused(size_of(8, 128, -1, 1), "max_requests is -1"));
  EXPECT_TRUE(refused(size_of(8, 128, 1, 1 << 27), "max_tokens is 134217728"));

  // Its low 32 bits alone would be a head dim.
  thrud_attention_shape shape = {sizeof shape, 0, 8, 2, 128, 1, 1};
  shape.v_head_dim = (int64_t{1} << 32) + 64;
  int64_t bytes = 0;
  EXPECT_TRUE(
      refused(thrud_attention_workspace_size(&context, &shape, &bytes), "v_head_dim 4294967360"));
}

TEST(Interface, MergeRefusesUnequalShapes) {
  const thrud_context context = THRUD_INIT(thrud_context);
  Tensor two({}, {.tokens = 2});
  Tensor three({}, {.tokens = 3});
  const float lse[3] = {};
  thrud_merge_args args = {sizeof args, 0, two.get(), lse, three.get(), lse, three.get()};
  EXPECT_TRUE(refused(thrud_merge(&context, &args), "out_b has shape [3, 1, 128]"));
  args.out_b = two.get();
  EXPECT_TRUE(refused(thrud_merge(&context, &args), "out has shape [3, 1, 128]"));
  args.lse_b = nullptr;
  EXPECT_TRUE(refused(thrud_merge(&context, &args), "lse_b is null"));
}

TEST(Interface, CalibrationRefusesPoorSamples) {
  const thrud_context context = THRUD_INIT(thrud_context);
  std::vector<double> totals(size_t{3} * 128);
  float fitted[128];
  thrud_calibration_sums sums = {sizeof sums, 1, 128, 0, 0, 0, totals.data()};
  Tensor one({}, {.tokens = 1}, noise_values(0));
  Tensor wide({}, {.tokens = 1, .heads = 2}, noise_values(0));
  Tensor nan({}, {.tokens = 1});
  EXPECT_TRUE(
      refused(thrud_calibration_add(&context, &sums, wide.get(), wide.get()), "k has shape"));
  EXPECT_EQ(sums.key_count, 0);
  check(thrud_calibration_add(&context, &sums, one.get(), one.get()));
  EXPECT_TRUE(refused(thrud_calibration_fit(&sums, fitted, fitted), "at least 2 tokens"));
  check(thrud_calibration_add(&context, &sums, one.get(), nan.get()));
  EXPECT_TRUE(refused(thrud_calibration_fit(&sums, fitted, fitted), "NaN or infinity"));
  EXPECT_TRUE(refused(thrud_calibration_fit_values(&sums, fitted), "v must be finite"));
  sums.key_count = 0;
  EXPECT_TRUE(refused(thrud_calibration_fit_values(&sums, fitted), "at least 1 token of v"));
  sums.key_count = -1;
  EXPECT_TRUE(refused(thrud_calibration_fit(&sums, fitted, fitted), "negative count"));
}

TEST(Interface, ReferenceAndPlainReadCheckTheirArguments) {
  Case call;
  call.requests = {{20}};
  call.appends = true;
  Scene scene({}, call);
  EXPECT_TRUE(refused(thrud_attention_reference(&scene.args, nullptr, nullptr), "not append"));
  scene.seq_lens.set(0, 33);
  EXPECT_THROW((void)scene.reference(), std::runtime_error);

  const uint8_t* data = scene.cache.memory.data();
  EXPECT_TRUE(refused(thrud_plain_read(&scene.context, data, 24), "multiple of 16"));
  EXPECT_TRUE(refused(thrud_plain_read(&scene.context, data + 8, 16), "aligned to 16"));
  EXPECT_TRUE(refused(thrud_plain_read(&scene.context, nullptr, 16), "data is null"));
}

THRUD_TEST_SUITE(FirstReleaseStructs, every_target());

// Past its own size, an older program's struct is followed by bytes that mean nothing.
template <class Struct>
void shrink(Struct& given, uint32_t size) {
  std::memset(reinterpret_cast<uint8_t*>(&given) + size, 0xA5, sizeof given - size);
  given.struct_size = size;
}

TEST_P(FirstReleaseStructs, HaveTheNewerFieldsReadAsZero) {
  Case call = with_requests({{90, 3, false}, {20, 1}});
  call.cache.draw_scales(1);
  call.window = 40;
  call.appends = true;
  Scene scene(device(), call);
  const Result expected = scene.run();
  shrink(*scene.cache.get(), 136);
  shrink(scene.args, 152);
  EXPECT_TRUE(same_bits(scene.run(), expected));

  thrud_attention_shape shape = scene.shape();
  shrink(shape, 40);
  int64_t bytes = 0;
  check(thrud_attention_workspace_size(&scene.context, &shape, &bytes));
  EXPECT_EQ(bytes, scene.context.workspace_bytes);
}

THRUD_TEST_SUITE(KernelNames, and_other_heads(every_target()));

TEST_P(KernelNames, GiveTheFormatAndFitTheirBuffer) {
  const thrud_context context = device().context();
  const CacheSpec cache = GetParam().cache();
  thrud_attention_shape shape = {sizeof shape, format(), 24, 4, cache.head_dim, 8, 8};
  shape.v_head_dim = cache.v_head_dim;
  char name[128];
  const thrud_status status = thrud_attention_kernel_name(&context, &shape, name, sizeof name);
  ASSERT_EQ(status, THRUD_OK) << thrud_last_error();
  EXPECT_PRED_FORMAT2(testing::IsSubstring, thrud_format_name(format()), name);
  EXPECT_TRUE(refused(thrud_attention_kernel_name(&context, &shape, name, 4), "capacity is 4"));
}

}  // namespace
}  // namespace thrud_test

// A refused call names its cause and changes nothing.
#include <cmath>

#include "support/fixture.h"

namespace thrud_test {
namespace {

// A valid call that appends, with every struct open to editing.
struct Call {
  explicit Call(Scene& scene)
      : context(scene.context),
        args(scene.args),
        cache(*args.cache),
        q(*args.q),
        k(*args.k),
        v(*args.v),
        out(*args.out) {
    args.cache = &cache;
    args.q = &q;
    args.k = &k;
    args.v = &v;
    args.out = &out;
  }

  thrud_context context;
  thrud_attention_args args;
  thrud_cache cache;
  thrud_tensor q;
  thrud_tensor k;
  thrud_tensor v;
  thrud_tensor out;
};

struct Mistake {
  const char* message;
  void (*make)(Call&);
  thrud_status status = THRUD_INVALID_ARGUMENT;
};

template <class T>
void misalign(T*& pointer, int bytes) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  pointer = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + bytes);
}

void expect_refused(const Target& target, std::initializer_list<Mistake> mistakes) {
  Case valid;
  valid.cache = {.format = target.format, .kv_heads = 2};
  valid.requests = {{40, 2}, {20, 1}};
  valid.appends = true;
  Scene scene(target.device, valid);
  const std::vector<uint8_t> before = scene.cache.memory.bytes();
  for (const Mistake& mistake : mistakes) {
    Call call(scene);
    mistake.make(call);
    EXPECT_EQ(thrud_attention(&call.context, &call.args), mistake.status) << mistake.message;
    EXPECT_PRED_FORMAT2(testing::IsSubstring, mistake.message, thrud_last_error());
  }
  EXPECT_TRUE(all_nan(scene.result().out));
  EXPECT_TRUE(scene.cache.memory.bytes() == before);
  EXPECT_TRUE(matches_reference(scene));
}

THRUD_TEST_SUITE(Errors, every_target());

TEST_P(Errors, InTensors) {
  expect_refused(
      GetParam(),
      {{"q is null", [](Call& c) { c.args.q = nullptr; }},
       {"out is null", [](Call& c) { c.args.out = nullptr; }},
       {"q.data is null", [](Call& c) { c.q.data = nullptr; }},
       {"q.struct_size is 0", [](Call& c) { c.q.struct_size = 0; }},
       {"q has dtype 3", [](Call& c) { c.q.dtype = 3; }},
       {"v has dtype -1", [](Call& c) { c.v.dtype = -1; }},
       {"q has shape [-1, 8, 128]", [](Call& c) { c.q.tokens = -1; }},
       {"q has shape [3, 0, 128]", [](Call& c) { c.q.heads = 0; }},
       {"2^30 rows", [](Call& c) { c.q.tokens = INT64_MAX; }},
       {"q must be aligned to 2 bytes", [](Call& c) { misalign(c.q.data, 1); }},
       {"q.token_stride", [](Call& c) { c.q.token_stride = INT64_MAX; }},
       {"out.head_stride", [](Call& c) { c.out.head_stride = INT64_MIN; }},
       {"q has head_dim 64 but the cache has 128", [](Call& c) { c.q.dim = 64; }},
       {"q_heads 7 is not a multiple of kv_heads 2", [](Call& c) { c.q.heads = 7; }},
       {"q_heads is 8192", [](Call& c) { c.q.heads = 8192; }},
       {"out has shape [2, 8, 128] but must be [3, 8, 128]", [](Call& c) { c.out.tokens = 2; }},
       {"same memory as q", [](Call& c) { c.out.data = c.q.data; }},
       {"lse must be aligned", [](Call& c) { misalign(c.args.lse, 2); }},
       {"k has shape [3, 1, 128] but must be [3, 2, 128]", [](Call& c) { c.k.heads = 1; }},
       {"v has shape [2, 2, 128]", [](Call& c) { c.v.tokens = 2; }},
       {"must be given together", [](Call& c) { c.args.v = nullptr; }},
       {"v has shape [2, 2, 128]",
        [](Call& c) {
          c.args.slots = nullptr;
          c.v.tokens = 2;
        }},
       {"slots must be aligned to 8", [](Call& c) { misalign(c.args.slots, 4); }}});
}

TEST_P(Errors, InTheCache) {
  expect_refused(
      GetParam(),
      {{"cache is null", [](Call& c) { c.args.cache = nullptr; }},
       {"format 99 is not known", [](Call& c) { c.cache.format = 99; }, THRUD_UNSUPPORTED},
       {"head_dim 72 is not supported (a multiple of 16 from 32 to 256, or 512)",
        [](Call& c) { c.cache.head_dim = 72; }, THRUD_UNSUPPORTED},
       {"v_head_dim 272", [](Call& c) { c.cache.v_head_dim = 272; }, THRUD_UNSUPPORTED},
       {"v_head_dim -64", [](Call& c) { c.cache.v_head_dim = -64; }, THRUD_UNSUPPORTED},
       {"out has shape [3, 8, 128] but must be [3, 8, 64]",
        [](Call& c) { c.cache.v_head_dim = 64; }},
       {"v has shape [3, 2, 128] but must be [3, 2, 64]",
        [](Call& c) { c.cache.v_head_dim = c.out.dim = 64; }},
       {"kv_heads is 0", [](Call& c) { c.cache.kv_heads = 0; }},
       {"page_size 24 is not a multiple of 16", [](Call& c) { c.cache.page_size = 24; }},
       {"page_size 0", [](Call& c) { c.cache.page_size = 0; }},
       {"num_pages is 0", [](Call& c) { c.cache.num_pages = 0; }},
       {"cache.k is null", [](Call& c) { c.cache.k = nullptr; }},
       {"cache.k must be aligned to 16", [](Call& c) { misalign(c.cache.k, 8); }},
       {"must be aligned to 16", [](Call& c) { c.cache.k_page_stride += 8; }},
       {"k_head_stride is 16 bytes, but must be at least",
        [](Call& c) { c.cache.k_head_stride = 16; }},
       {"k_page_stride is -16 bytes", [](Call& c) { c.cache.k_page_stride = -16; }},
       {"past 2^48 bytes", [](Call& c) { c.cache.k_page_stride = int64_t{1} << 62; }}});
}

TEST_P(Errors, InFieldsThatDependOnTheFormat) {
  static const float kNumber = 1;
  if (format() != THRUD_FORMAT_FP8) {
    expect_refused(GetParam(), {{"for an fp8 cache", [](Call& c) { c.cache.v_scale = &kNumber; }}});
  }
  if (thrud_format_is_packed(format()) != 0) {
    const auto misalign_gain = [](Call& c) { misalign(c.cache.value_gain = &kNumber, 2); };
    expect_refused(GetParam(), {{"cache.value_gain must be aligned to 4", misalign_gain}});
    return;
  }
  expect_refused(
      GetParam(),
      {{"for a packed cache", [](Call& c) { c.cache.key_gain = &kNumber; }},
       {"value_gain) is for a packed cache", [](Call& c) { c.cache.value_gain = &kNumber; }},
       {"cache.v is null", [](Call& c) { c.cache.v = nullptr; }},
       {"v_token_stride is 0 bytes", [](Call& c) { c.cache.v_token_stride = 0; }}});
}

TEST_P(Errors, InRequestsAndOptions) {
  expect_refused(
      GetParam(),
      {{"requests is -1", [](Call& c) { c.args.requests = -1; }},
       {"requests is 65537 but must be 0 to 65536", [](Call& c) { c.args.requests = 65537; }},
       {"page_table is null", [](Call& c) { c.args.page_table = nullptr; }},
       {"seq_lens is null", [](Call& c) { c.args.seq_lens = nullptr; }},
       {"q_starts must be aligned", [](Call& c) { misalign(c.args.q_starts, 1); }},
       {"max_pages is negative", [](Call& c) { c.args.max_pages = -1; }},
       {"page_table_stride is -1", [](Call& c) { c.args.page_table_stride = -1; }},
       {"max_q_len is negative", [](Call& c) { c.args.max_q_len = -1; }},
       {"cannot share equally; pass q_starts", [](Call& c) { c.args.q_starts = nullptr; }},
       {"tree_mask covers at most 64 tokens",
        [](Call& c) {
          c.args.q_starts = nullptr;
          c.args.tree_mask = c.args.slots;
          c.q.tokens = 130;
        }},
       {"scale is nan", [](Call& c) { c.args.scale = NAN; }},
       {"scale is 1e+31", [](Call& c) { c.args.scale = 1e31F; }},
       {"softcap is 1e+38", [](Call& c) { c.args.softcap = 1e38F; }},
       {"softcap is -1", [](Call& c) { c.args.softcap = -1; }},
       {"softcap is inf", [](Call& c) { c.args.softcap = INFINITY; }},
       {"window is negative", [](Call& c) { c.args.window = -1; }},
       {"args sets a reserved field", [](Call& c) { c.args.reserved = 1; }, THRUD_UNSUPPORTED}});
}

TEST_P(Errors, InTheRareMasks) {
  static const float kSlopes[8] = {};
  expect_refused(
      GetParam(),
      {{"window_ahead is negative (-1)", [](Call& c) { c.args.window_ahead = -1; }},
       {"attention_chunk is negative (-8)", [](Call& c) { c.args.attention_chunk = -8; }},
       {"max_spans is -1", [](Call& c) { c.args.max_spans = -1; }},
       {"max_spans is 1025 but must be 0 to 1024", [](Call& c) { c.args.max_spans = 1025; }},
       {"spans is null", [](Call& c) { c.args.max_spans = 1; }},
       {"spans must be aligned to 4", [](Call& c) { misalign(c.args.spans = c.args.seq_lens, 2); }},
       {"alibi_slopes must be aligned to 4",
        [](Call& c) { misalign(c.args.alibi_slopes = kSlopes, 1); }}});
}

// A GPU could not report these without synchronising.
TEST_P(Errors, InSlopesAndValueGains) {
  if (device().is_gpu()) GTEST_SKIP();
  for (const float bad : {NAN, -INFINITY}) {
    Case call = with_requests({{20}});
    call.alibi_slopes = {0, 0, 0, 0, 0, 0, 0, bad};
    EXPECT_TRUE(refused(Scene(device(), call).launch(), "alibi_slopes[7] is"));
  }
  if (thrud_format_is_packed(format()) == 0) return;
  Case call = with_requests({{20}});
  call.cache.kv_heads = 2;
  call.cache.value_gain.assign(256, 1);
  Scene scene(device(), call);
  Tensor rows(device(), scene.cache.rows(1), noise_values(0));
  for (const float bad : {0.0F, 1e-40F, NAN, INFINITY}) {
    scene.cache.value_gain.set(255, bad);
    EXPECT_TRUE(refused(scene.launch(), "cache.value_gain[1][127] is"));
    EXPECT_TRUE(refused(scene.cache.append(rows, rows, {0}), "cache.value_gain[1][127] is"));
  }
}

// Python checks a GPU's cache by such a call on the CPU, where reading it would be a crash.
TEST_P(Errors, AnAppendOfNoTokensReadsNoValueGain) {
  if (thrud_format_is_packed(format()) == 0) GTEST_SKIP();
  Case call = with_requests({{20}});
  call.cache.value_gain.assign(128, NAN);
  Cache cache(device(), call.cache);
  Tensor none(device(), cache.rows(0), noise_values(0));
  EXPECT_EQ(cache.append(none, none, {}), THRUD_OK) << thrud_last_error();
}

TEST_P(Errors, ATreeWithARareMask) {
  const Case tree = with_requests({{20, 2, false, {1, 3}}});
  std::vector<Case> calls(4, tree);
  calls[0].window_ahead = 1;
  calls[1].attention_chunk = 16;
  calls[2].span_slots = 1;
  calls[3].alibi_slopes.assign(tree.q_heads, 0);
  for (const Case& call : calls) {
    Scene scene(device(), call);
    EXPECT_TRUE(refused(scene.launch(), "tree_mask does not go with")) << call;
    EXPECT_TRUE(all_nan(scene.result().out));
  }
}

TEST_P(Errors, InTheContext) {
  expect_refused(
      GetParam(),
      {{"device_type is 2", [](Call& c) { c.context.device_type = 2; }},
       {"\"abacus\"", [](Call& c) { c.context.platform = "abacus"; }},
       {"workspace has 0 bytes", [](Call& c) { c.context.workspace = nullptr; },
        THRUD_WORKSPACE_TOO_SMALL},
       {"workspace must be aligned to 16", [](Call& c) { misalign(c.context.workspace, 8); }}});
  if (device().is_gpu()) return;
  expect_refused(GetParam(), {{"threads is -1", [](Call& c) { c.context.threads = -1; }},
                              {"threads is 1025", [](Call& c) { c.context.threads = 1025; }}});
}

THRUD_TEST_SUITE(GpuErrors, gpu_targets());

TEST_P(GpuErrors, InTheContextAndTypes) {
  Case call = with_requests({{20}});
  call.appends = true;
  Scene scene(device(), call);
  const auto expect_named = [&](const char* name, const std::function<void(Call&)>& make) {
    Call wrong(scene);
    make(wrong);
    EXPECT_NE(thrud_attention(&wrong.context, &wrong.args), THRUD_OK) << name;
    EXPECT_PRED_FORMAT2(testing::IsSubstring, name, thrud_last_error());
  };
  expect_named("device_index", [](Call& c) { c.context.device_index = 4096; });
  expect_named("sm_count", [](Call& c) { c.context.sm_count = -1; });
  expect_named("float32", [](Call& c) {
    c.q.dtype = THRUD_DTYPE_FP32;
    c.q.data = c.cache.k;  // Twice as wide, it would reach into out, which is another mistake.
  });
  expect_named("float32", [](Call& c) { c.k.dtype = c.v.dtype = THRUD_DTYPE_FP32; });
  if (format() <= THRUD_FORMAT_FP16) {
    expect_named("fp16", [](Call& c) { c.q.dtype ^= 1; });
    expect_named("fp16", [](Call& c) { c.v.dtype ^= 1; });
  }
  EXPECT_TRUE(all_nan(scene.result().out));
  EXPECT_TRUE(matches_reference(scene));
}

}  // namespace
}  // namespace thrud_test

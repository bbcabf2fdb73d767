#include "support/draw.h"

#include <algorithm>
#include <climits>

#include "support/heads.h"

namespace thrud_test {
namespace {

// What a case may cost the reference.
constexpr int kMostProducts = 24'000'000;
constexpr int kMostStoredNumbers = 400'000;

int draw_request_count(Random& random, Step step) {
  if (step == Step::kCrowd) return random.between(30, 400);
  if (step == Step::kChunk) return random.between(1, 2);
  return step == Step::kMixed ? random.between(2, 8) : random.size_up_to(12);
}

Head draw_general_head(Random& random) {
  const auto any_dim = [&] { return random.one_in(12) ? 512 : 16 * random.between(2, 16); };
  if (random.one_in(2)) return kStoredHeads[random.bits() % std::size(kStoredHeads)];
  const int key_dim = any_dim();
  return {key_dim, random.one_in(2) ? key_dim : any_dim()};
}

Head draw_head(Random& random, const Device& device, thrud_format format, Variety variety) {
  if (variety == Variety::kLean) {
    if (thrud_format_is_packed(format) != 0 && random.one_in(5)) return kLeanOnlyIfPacked;
    const int dim = random.pick({64, 128, 256});
    return {dim, dim};
  }
  while (true) {
    const Head head = draw_general_head(random);
    if (serves(device, format, head)) return head;
  }
}

int widest_dim(const Case& call) { return std::max(call.cache.head_dim, call.cache.value_dim()); }

void draw_shape(Random& random, Step step, Case& call) {
  CacheSpec& cache = call.cache;
  const bool crowd = step == Step::kCrowd;
  cache.kv_heads = crowd ? random.pick({1, 2}) : random.pick({1, 1, 2, 2, 3, 4, 8});
  cache.page_size = crowd ? 16 : random.pick({16, 16, 16, 32, 48, 64, 80, 128, 272});
  const int widest = step == Step::kDecode ? 72 : 16 / std::min(cache.kv_heads, 4);
  call.q_heads = cache.kv_heads * random.size_up_to(crowd ? 6 : widest);
}

int draw_tokens(Random& random, Step step, const Case& call) {
  const int longest_chunk = std::min(200'000 / widest_dim(call) / call.q_heads + 1, 400);
  switch (step) {
    case Step::kDecode:
      return 1;
    case Step::kVerify:
      return random.between(1, 12);
    case Step::kTree:
      return random.one_in(8) ? 64 : random.size_up_to(64);
    case Step::kChunk:
      return random.between(1, longest_chunk);
    case Step::kMixed:
      return random.pick({0, 1, 1, random.between(2, 8), random.between(1, longest_chunk)});
    case Step::kCrowd:
      break;
  }
  return random.pick({0, 1, 1, 1, 2});
}

int draw_length(Random& random, int tokens, int longest) {
  if (random.one_in(12)) return random.between(0, tokens);  // Some rows lie before the start.
  if (random.one_in(10)) return tokens;
  const int length = random.one_in(3) ? random.size_up_to(longest) : random.between(1, longest);
  const int near_edge = length - length % random.pick({16, 64}) + random.between(-1, 1);
  return std::max(random.one_in(3) ? near_edge : length, tokens);
}

void draw_requests(Random& random, Step step, Case& call) {
  call.requests.resize(draw_request_count(random, step));
  const bool equal = step != Step::kMixed && random.one_in(2);
  const int first_tokens = std::max(draw_tokens(random, step, call), 1);
  for (Request& request : call.requests) {
    request.tokens = equal ? first_tokens : draw_tokens(random, step, call);
  }
  call.requests[random.bits() % call.requests.size()].tokens = first_tokens;

  const int dim = widest_dim(call);
  const int longest =
      std::max(std::min(kMostProducts / (call.rows() * call.q_heads * dim),
                        kMostStoredNumbers /
                            (static_cast<int>(call.requests.size()) * call.cache.kv_heads * dim)),
               20);
  const int first_length = draw_length(random, first_tokens, longest);
  const bool same_length = equal && random.one_in(2);
  const int causal = random.pick({0, 1, 1, 1, 2});  // 2: a flag for each request.
  for (Request& request : call.requests) {
    request.length = same_length ? first_length : draw_length(random, request.tokens, longest);
    request.causal = causal == 2 ? random.one_in(2) : causal == 1;
    if (step == Step::kTree) request.tree = draw_tree(random, request.tokens);
  }
  if (random.one_in(3)) call.window = random.size_up_to(random.pick({8, longest, longest}));
}

void draw_logits(Random& random, Case& call) {
  // With q = 0 every visible token counts the same, so none can be dropped unseen.
  call.q = noise_times(random.pick({0.0F, 0.3F, 1.0F, 1.0F, 3.0F}));
  if (random.one_in(5)) call.scale = random.pick({0.02F, 0.11F, -0.07F});
  if (random.one_in(5)) call.softcap = random.pick({1.5F, 8.0F, 50.0F});
  if (random.one_in(4)) call.sinks.resize(call.q_heads);
  for (float& sink : call.sinks) sink = random.one_in(16) ? -INFINITY : 2 + 1.5F * random.normal();
}

void draw_rare_masks(Random& random, Case& call) {
  const int longest = std::ranges::max(call.requests, {}, &Request::length).length + 1;
  if (random.one_in(3)) call.window_ahead = random.pick({1, random.size_up_to(longest), INT_MAX});
  if (random.one_in(3)) call.attention_chunk = random.pick({16, 64, random.size_up_to(longest)});
  if (random.one_in(2)) {
    call.spans_in_window = random.one_in(2);
    call.span_slots = random.pick({0, 0, 40});
    for (Request& request : call.requests) {
      request.spans = draw_spans(random, request.length, request.tokens);
    }
  }

  // Beside a sink, a steep slope would leave a row far before the start too small for a float.
  const float steepest = call.sinks.empty() ? random.pick({0.004F, 0.1F, 1.0F}) : 0.004F;
  if (random.one_in(3)) call.alibi_slopes.resize(call.q_heads);
  for (float& slope : call.alibi_slopes) {
    slope = random.one_in(12) ? -0.002F : steepest * static_cast<float>(random.between(0, 64)) / 64;
  }
}

void draw_memory(Random& random, const Device& device, Case& call) {
  call.cache.layout = static_cast<Layout>(random.between(0, 3));
  call.cache.page_gap = random.pick({0, 0, 16, 1008});
  if (random.one_in(2)) call.cache.draw_scales(random.bits());
  const bool any_half = call.cache.format > THRUD_FORMAT_FP16;
  if (!device.is_gpu() || any_half) call.dtype = random.between(0, device.is_gpu() ? 1 : 2);

  // A large sink leaves outputs too small for fp16.
  if (random.one_in(3)) call.out_dtype = random.between(0, 2);
  if (!call.sinks.empty()) call.out_dtype = random.pick({THRUD_DTYPE_BF16, THRUD_DTYPE_FP32});
  if (random.one_in(4)) call.token_gap = random.pick({1, 8, 200});
  if (random.one_in(4)) call.head_gap = random.pick({1, 2, 64});
  if (random.one_in(4)) call.table_gap = random.between(1, 5);
  if (random.one_in(4)) call.max_length = random.size_up_to(20'000);
  if (random.one_in(8)) call.rows_before = random.size_up_to(20);
  if (random.one_in(5)) call.rows_after = random.size_up_to(20);
}

}  // namespace

Step draw_step(Random& random) {
  return static_cast<Step>(random.between(0, static_cast<int>(Step::kCrowd)));
}

Variety variety_of(int draw) { return draw % 2 == 0 ? Variety::kLean : Variety::kGeneral; }

Case draw_case(Random& random, const Device& device, thrud_format format, Step step,
               Variety variety) {
  Case call;
  call.cache.format = format;
  call.seed = random.bits() % 1'000'000;
  call.cache.set_head(draw_head(random, device, format, variety));
  draw_shape(random, step, call);
  draw_requests(random, step, call);
  draw_logits(random, call);
  draw_memory(random, device, call);
  call.batch_invariant = random.one_in(5);
  call.q_starts = random.one_in(2);
  call.counters = random.one_in(2);
  call.appends = random.one_in(2);
  if (random.one_in(2)) call.max_q_len = random.pick({0, 1, random.size_up_to(300), INT_MAX});
  if (variety == Variety::kLean) return call;

  if (step != Step::kTree && !random.one_in(5)) draw_rare_masks(random, call);
  if (random.one_in(2)) call.cache.draw_value_gain(random.bits());
  call.cache.row_gap = random.pick({0, 16, 80});
  return call;
}

Device draw_workers(Random& random, const Device& device) {
  return device.with_workers(device.is_gpu() ? random.pick({0, 0, 1, 1, 2, 3, 8, 20})
                                             : random.pick({1, 1, 2, 3, 7}));
}

std::vector<int64_t> draw_tree(Random& random, int tokens) {
  std::vector<int> parents(tokens, -1);
  const int spread = random.pick({2, 64});
  for (int token = 1; token < tokens; ++token) {
    parents[token] = random.between(std::max(token - spread, -1), token - 1);
  }
  return tree_of(parents);
}

std::vector<Span> draw_spans(Random& random, int length, int tokens) {
  const auto draw_edge = [&] {
    if (random.one_in(12)) return random.pick({INT_MIN, -1, 0, length, length + 70, INT_MAX});
    return random.one_in(3) ? random.between(0, length) : length - random.between(-2, tokens + 2);
  };
  std::vector<Span> spans(random.between(0, 4));
  for (Span& span : spans) {
    span = {draw_edge(), draw_edge()};
    if (span.first > span.end && !random.one_in(6)) std::swap(span.first, span.end);
  }
  return spans;
}

}  // namespace thrud_test

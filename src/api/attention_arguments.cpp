#include <cmath>

#include "api/arguments.h"

namespace thrud::api {
namespace {

constexpr int kMaxRequests = 1 << 16;
constexpr int kMaxSpans = 1024;  // Each row looks through all of its request's.

void check_requests(int requests, const char* name) {
  require(requests >= 0 && requests <= kMaxRequests, name, " is ", requests, " but must be 0 to ",
          kMaxRequests);
}

void add_requests(const thrud_attention_args& args, AttentionProblem& problem) {
  check_requests(args.requests, "requests");
  require(args.max_pages >= 0, "max_pages is negative (", args.max_pages, ")");
  require(args.page_table_stride >= 0 && args.page_table_stride <= INT32_MAX,
          "page_table_stride is ", args.page_table_stride, " but must be 0 to ", INT32_MAX);
  require(args.max_q_len >= 0, "max_q_len is negative (", args.max_q_len, ")");
  problem.requests = args.requests;
  problem.page_table =
      checked_array(args.page_table, args.requests > 0 && args.max_pages > 0, "page_table");
  problem.page_table_stride = args.page_table_stride != 0 ? args.page_table_stride : args.max_pages;
  problem.max_length = static_cast<int32_t>(
      std::min<int64_t>(int64_t{args.max_pages} * problem.cache.page_size, kMaxLength));
  problem.seq_lens = checked_array(args.seq_lens, args.requests > 0, "seq_lens");
  problem.q_starts = checked_array(args.q_starts, false, "q_starts");
  if (args.q_starts != nullptr || args.requests == 0) return;

  require(problem.q.tokens % args.requests == 0, "q has ", problem.q.tokens, " tokens, which ",
          args.requests, " requests cannot share equally; pass q_starts");
  problem.tokens_each = problem.q.tokens / args.requests;
  require(args.tree_mask == nullptr || problem.tokens_each <= kMaxTreeTokens,
          "tree_mask covers at most ", kMaxTreeTokens, " tokens a request, not ",
          problem.tokens_each);
}

// A number of positions, where 0 means no limit.
int32_t checked_reach(int32_t positions, const char* name) {
  require(positions >= 0, name, " is negative (", positions, ")");
  return positions == 0 ? kMaxLength : std::min(positions, kMaxLength);
}

void add_options(const thrud_attention_args& args, AttentionProblem& problem) {
  // Nearer float's limit, a logit over the softcap underflows, and scale * log2(e) overflows.
  constexpr float kLargest = 1e30F;
  require(std::abs(args.scale) <= kLargest, "scale is ", args.scale, " but must be -1e30 to 1e30");
  require(args.softcap == 0 || (args.softcap >= 1e-30F && args.softcap <= kLargest), "softcap is ",
          args.softcap, " but must be 1e-30 to 1e30, or 0 for none");
  problem.scale = args.scale != 0 ? args.scale : 1 / std::sqrt(static_cast<float>(problem.q.dim));
  problem.softcap = args.softcap;
  problem.window = checked_reach(args.window, "window");
  problem.causal = args.non_causal == 0;
  problem.causal_flags = args.causal;
  problem.sinks = checked_array(args.sinks, false, "sinks");
  problem.tree_mask = checked_array(args.tree_mask, false, "tree_mask");
  problem.batch_invariant = args.batch_invariant != 0;
}

void add_rare_masks(const thrud_attention_args& args, AttentionProblem& problem) {
  require(args.max_spans >= 0 && args.max_spans <= kMaxSpans, "max_spans is ", args.max_spans,
          " but must be 0 to ", kMaxSpans);
  RareMasks& rare = problem.rare;
  rare.spans = checked_array(args.spans, args.requests > 0 && args.max_spans > 0, "spans");
  rare.max_spans = args.max_spans;
  rare.spans_in_window = args.spans_in_window != 0;
  rare.window_ahead =
      args.window_ahead == 0 ? problem.window : checked_reach(args.window_ahead, "window_ahead");
  rare.chunk = checked_reach(args.attention_chunk, "attention_chunk");
  rare.alibi_slopes = checked_array(args.alibi_slopes, false, "alibi_slopes");
  rare.used = rare.max_spans > 0 || rare.window_ahead != problem.window ||
              rare.chunk != kMaxLength || rare.alibi_slopes != nullptr;
  if (rare.used && problem.tree_mask != nullptr) {
    fail(Fault::kUnsupported,
         "tree_mask does not go with spans, attention_chunk, window_ahead or alibi_slopes");
  }
}

// 0 if the tensor has gaps. As in PyTorch, those are not compared: two slices may interleave.
int64_t dense_bytes(const Tensor& tensor) {
  const int64_t row = int64_t{tensor.dim} * bytes_of(tensor.dtype);
  const bool dense = tensor.head_stride == row && tensor.token_stride == tensor.heads * row;
  return dense ? tensor.tokens * tensor.token_stride : 0;
}

bool partly_overlap(const Tensor& a, const Tensor& b) {
  const auto gap = static_cast<int64_t>(reinterpret_cast<uintptr_t>(b.data) -
                                        reinterpret_cast<uintptr_t>(a.data));
  return dense_bytes(a) > 0 && dense_bytes(b) > 0 && gap < dense_bytes(a) && -gap < dense_bytes(b);
}

}  // namespace

AttentionProblem checked_attention(const thrud_attention_args& args) {
  AttentionProblem problem{};
  problem.cache = checked_cache(args.cache);
  problem.q = checked_tensor(args.q, "q");
  require(problem.q.dim == problem.cache.head.key_dim, "q has head_dim ", problem.q.dim,
          " but the cache has ", problem.cache.head.key_dim);
  check_group(problem.q.heads, problem.cache.kv_heads);
  problem.group = problem.q.heads / problem.cache.kv_heads;
  add_requests(args, problem);
  add_options(args, problem);
  add_rare_masks(args, problem);
  return problem;
}

SlotProblem checked_new_tokens(const thrud_attention_args& args, const AttentionProblem& problem) {
  if (args.k == nullptr && args.v == nullptr && args.slots == nullptr) return {};
  require(args.k != nullptr && args.v != nullptr, "k and v must be given together");
  if (args.slots != nullptr) return checked_slot_problem(problem.cache, args.k, args.v, args.slots);

  const Cache& cache = problem.cache;
  const Tensor k = checked_tensor(args.k, "k");
  const Tensor v = checked_tensor(args.v, "v");
  const bool shared_equally = problem.q_starts == nullptr && problem.requests > 0;
  const int tokens = shared_equally ? k.tokens : problem.q.tokens;
  check_shape(k, "k", tokens, cache.kv_heads, cache.head.key_dim);
  check_shape(v, "v", tokens, cache.kv_heads, cache.head.value_dim);
  require(!shared_equally || tokens % problem.requests == 0, "k has ", tokens, " tokens, which ",
          problem.requests, " requests cannot share equally; pass slots");
  const RequestEnds ends{.page_table = problem.page_table,
                         .seq_lens = problem.seq_lens,
                         .q_starts = problem.q_starts,
                         .page_table_stride = problem.page_table_stride,
                         .max_length = problem.max_length,
                         .requests = problem.requests,
                         .tokens_each = shared_equally ? tokens / problem.requests : 0};
  return {cache, k, v, nullptr, ends};
}

void add_checked_outputs(const thrud_attention_args& args, AttentionProblem& problem) {
  problem.out = checked_tensor(args.out, "out");
  check_shape(problem.out, "out", problem.q.tokens, problem.q.heads, problem.cache.head.value_dim);
  require(problem.q.tokens == 0 || problem.out.data != problem.q.data,
          "out must not be the same memory as q");
  require(!partly_overlap(problem.out, problem.q), "out must not overlap q");
  problem.lse = checked_array(args.lse, false, "lse");
}

AttentionShape checked_attention_shape(const thrud_attention_shape* shape) {
  const thrud_attention_shape given = read_struct(shape, "shape");
  const Format format = checked_format(given.format);
  const HeadShape head = checked_head(given.kv_heads, given.head_dim, given.v_head_dim);
  check_group(given.q_heads, given.kv_heads);
  check_requests(given.max_requests, "max_requests");
  require(given.max_tokens >= 0 && given.max_tokens < (1 << 30) / given.q_heads, "max_tokens is ",
          given.max_tokens, "; times q_heads it must be 0 to under 2^30");
  return {format,
          given.q_heads,
          given.kv_heads,
          head,
          given.max_requests,
          static_cast<int32_t>(given.max_tokens),
          given.batch_invariant != 0};
}

}  // namespace thrud::api

#include "support/scene.h"

#include <algorithm>
#include <stdexcept>

#include "support/random.h"

namespace thrud_test {
namespace {

constexpr int64_t kGuardBytes = 4112;  // Leaves the workspace aligned to 16 bytes and no more.
constexpr uint8_t kNanByte = 0xFF;

enum class Role : uint8_t { kQuery, kKey, kValue };

CacheSpec with_pages(CacheSpec spec, int num_pages) {
  spec.num_pages = num_pages;
  return spec;
}

Tensor input_of(const Device& device, const Case& call, Role role,
                const std::vector<Placement::Token>& tokens) {
  TensorSpec spec{call.dtype.value_or(call.cache.dtype()), static_cast<int>(tokens.size()),
                  role == Role::kQuery ? call.q_heads : call.cache.kv_heads,
                  role == Role::kValue ? call.cache.value_dim() : call.cache.head_dim};
  if (role != Role::kKey) {
    spec.token_gap = call.token_gap;
    spec.head_gap = call.head_gap;
  }
  const Values* const by_role[] = {&call.q, &call.k, &call.v};
  const Values& values = *by_role[static_cast<int>(role)];
  const uint64_t key = hash(call.seed, static_cast<int>(role));
  return {device, spec, [&](int row, int head, int channel) {
            const auto [request, position] = tokens[row];
            if (request < 0) return NAN;
            const int64_t index = int64_t{request} << 44 | int64_t{position} << 20 |
                                  channel / 256 << 19 | head << 8 | channel % 256;
            return values({request, position, head, channel, noise(key, index)});
          }};
}

TensorSpec output_of(const Case& call) {
  return {call.out_dtype.value_or(call.dtype.value_or(call.cache.dtype())),
          call.rows(),
          call.q_heads,
          call.cache.value_dim(),
          call.token_gap,
          call.head_gap};
}

template <class T, class Field>
std::vector<T> each_request(const Case& call, Field Request::* field) {
  std::vector<T> values;
  values.reserve(call.requests.size());
  for (const Request& request : call.requests) values.push_back(request.*field);
  return values;
}

template <class Field>
bool all_agree(const Case& call, Field Request::* field) {
  return std::ranges::adjacent_find(call.requests, std::not_equal_to(), field) ==
         call.requests.end();
}

std::vector<int32_t> starts_of(const Case& call) {
  const bool shared_equally =
      all_agree(call, &Request::tokens) && call.rows_before + call.rows_after == 0;
  if (!call.q_starts && shared_equally) return {};
  std::vector<int32_t> starts = {call.rows_before};
  for (const Request& request : call.requests) starts.push_back(starts.back() + request.tokens);
  return starts;
}

std::vector<int64_t> masks_of(const Case& call) {
  std::vector<int64_t> masks(call.rows_before, -1);
  for (const Request& request : call.requests) {
    masks.insert(masks.end(), request.tree.begin(), request.tree.end());
  }
  masks.resize(std::ssize(masks) == call.rows_before ? 0 : call.rows(), -1);
  return masks;
}

std::vector<Span> spans_of(const Case& call) {
  const int each = call.max_spans();
  std::vector<Span> spans(call.requests.size() * each);
  for (int64_t r = 0; r < std::ssize(call.requests); ++r) {
    std::ranges::copy(call.requests[r].spans, spans.begin() + r * each);
  }
  return spans;
}

template <class T>
bool all_equal(const std::vector<T>& values, T value) {
  return std::ranges::count(values, value) == std::ssize(values);
}

}  // namespace

Scene::Scene(const Device& on, const Case& described)
    : device(on),
      call(described),
      placement(call),
      cache(device, with_pages(call.cache, placement.num_pages)),
      q(input_of(device, call, Role::kQuery, placement.queries)),
      k(input_of(device, call, Role::kKey, placement.step)),
      v(input_of(device, call, Role::kValue, placement.step)),
      out(device, output_of(call)),
      lse(device, std::vector<float>(int64_t{call.rows()} * call.q_heads, NAN)),
      page_table(device, placement.page_table),
      seq_lens(device, each_request<int32_t>(call, &Request::length)),
      q_starts(device, starts_of(call)),
      slots(device, placement.step_slots),
      causal(device, all_agree(call, &Request::causal)
                         ? std::vector<uint8_t>()
                         : each_request<uint8_t>(call, &Request::causal)),
      sinks(device, call.sinks),
      tree_mask(device, masks_of(call)),
      spans(device, spans_of(call)),
      alibi_slopes(device, call.alibi_slopes),
      counters(device, std::vector<int32_t>(call.counters ? THRUD_COUNTER_COUNT : 0)),
      context(device.context()),
      workspace(device, workspace_bytes() + 2 * kGuardBytes),
      args(arguments(Side::kDevice)) {
  workspace.fill(kNanByte);
  context.workspace = workspace.data() + kGuardBytes;
  context.workspace_bytes = workspace.size() - 2 * kGuardBytes;
  if (device.is_gpu()) context.counters = counters.data();
  args.out = out.get();
  args.lse = lse.data();
  if (call.appends) {
    args.k = k.get();
    args.v = v.get();
    args.slots = slots.data();
  }
  if (placement.earlier.empty()) return;
  Tensor earlier_k = input_of(device, call, Role::kKey, placement.earlier);
  Tensor earlier_v = input_of(device, call, Role::kValue, placement.earlier);
  check(cache.append(earlier_k, earlier_v, placement.earlier_slots));
}

Result Scene::result() {
  std::vector<uint8_t> guards(2 * kGuardBytes);
  workspace.read(guards.data(), 0, kGuardBytes);
  workspace.read(guards.data() + kGuardBytes, workspace.size() - kGuardBytes, kGuardBytes);
  if (!all_equal(guards, kNanByte)) throw std::runtime_error("wrote outside the workspace");
  if (!all_equal(counters.pull(), 0)) throw std::runtime_error("left a counter above zero");
  const std::vector<float>& logs = lse.pull();
  return {out.values(), {logs.begin(), logs.end()}};
}

Result Scene::run() {
  spoil_outputs();
  check(launch());
  return result();
}

Result Scene::reference() {
  std::vector<uint8_t> bytes = cache.memory.bytes();
  const thrud_cache host_cache = cache.on_host(bytes.data());
  const thrud_tensor host_q = q.on_host();
  thrud_attention_args host_args = arguments(Side::kHost);
  host_args.cache = &host_cache;
  host_args.q = &host_q;
  Result expected{std::vector<double>(lse.host().size() * call.cache.value_dim()),
                  std::vector<double>(lse.host().size())};
  check(thrud_attention_reference(&host_args, expected.out.data(), expected.lse.data()));
  return expected;
}

void Scene::spoil_outputs() {
  out.memory().fill(kNanByte);
  lse.memory().fill(kNanByte);
}

thrud_attention_shape Scene::shape() const {
  thrud_attention_shape largest = THRUD_INIT(thrud_attention_shape);
  largest.format = call.cache.format;
  largest.q_heads = call.q_heads;
  largest.kv_heads = call.cache.kv_heads;
  largest.head_dim = call.cache.head_dim;
  largest.v_head_dim = call.cache.v_head_dim;
  largest.max_requests = static_cast<int32_t>(call.requests.size());
  largest.max_tokens = call.rows();
  largest.batch_invariant = call.batch_invariant ? 1 : 0;
  return largest;
}

thrud_attention_args Scene::arguments(Side side) {
  thrud_attention_args made = THRUD_INIT(thrud_attention_args);
  made.requests = static_cast<int32_t>(call.requests.size());
  made.cache = cache.get();
  made.q = q.get();
  made.page_table = page_table.data(side);
  made.page_table_stride = call.table_gap == 0 ? 0 : placement.max_pages + call.table_gap;
  made.max_pages = placement.max_pages;
  for (const Request& request : call.requests) {
    made.max_q_len = call.max_q_len.value_or(std::max(made.max_q_len, request.tokens));
  }
  made.seq_lens = seq_lens.data(side);
  made.q_starts = q_starts.data(side);
  made.scale = call.scale;
  made.softcap = call.softcap;
  made.non_causal = call.requests.empty() || call.requests.front().causal ? 0 : 1;
  made.window = call.window;
  made.causal = causal.data(side);
  made.sinks = sinks.data(side);
  made.tree_mask = tree_mask.data(side);
  made.batch_invariant = call.batch_invariant ? 1 : 0;
  made.window_ahead = call.window_ahead;
  made.attention_chunk = call.attention_chunk;
  made.spans = reinterpret_cast<const int32_t*>(spans.data(side));
  made.max_spans = call.max_spans();
  made.spans_in_window = call.spans_in_window ? 1 : 0;
  made.alibi_slopes = alibi_slopes.data(side);
  return made;
}

int64_t Scene::workspace_bytes() const {
  const thrud_attention_shape largest = shape();
  int64_t bytes = 0;
  check(thrud_attention_workspace_size(&context, &largest, &bytes));
  return bytes;
}

}  // namespace thrud_test

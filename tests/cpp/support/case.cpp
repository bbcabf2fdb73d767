#include "support/case.h"

#include <algorithm>
#include <ostream>

namespace thrud_test {
namespace {

void print_request(std::ostream& stream, const Request& request) {
  stream << ' ' << request.length << ':' << request.tokens << (request.causal ? "" : "n");
  for (size_t i = 0; i < request.spans.size() && i < 6; ++i) {
    stream << '[' << request.spans[i].first << ',' << request.spans[i].end << ')';
  }
  if (request.tree.empty()) return;
  stream << std::hex << "(tree";
  for (size_t i = 0; i < request.tree.size() && i < 6; ++i) stream << ' ' << request.tree[i];
  stream << std::dec << (request.tree.size() > 6 ? " ...)" : ")");
}

}  // namespace

Values constant(float value) {
  return [value](const Element&) { return value; };
}

Values noise_times(float factor) {
  return [factor](const Element& element) { return factor * element.noise; };
}

float position_of(const Element& element) { return static_cast<float>(element.position); }

int Case::rows() const { return first_row(static_cast<int>(requests.size())) + rows_after; }

int Case::first_row(int request) const {
  int row = rows_before;
  for (int r = 0; r < request; ++r) row += requests[r].tokens;
  return row;
}

int Case::max_spans() const {
  int most = span_slots;
  for (const Request& request : requests) {
    most = std::max(most, static_cast<int>(request.spans.size()));
  }
  return most;
}

std::vector<int64_t> tree_of(const std::vector<int>& parents) {
  std::vector<int64_t> masks;
  for (const int parent : parents) {
    const auto own = static_cast<int64_t>(uint64_t{1} << masks.size());
    masks.push_back(parent < 0 ? own : own | masks[parent]);
  }
  return masks;
}

std::ostream& operator<<(std::ostream& stream, const Case& call) {
  const CacheSpec& cache = call.cache;
  stream << thrud_format_name(cache.format) << " heads " << call.q_heads << '/' << cache.kv_heads
         << " d" << cache.head_dim << '/' << cache.value_dim() << " page " << cache.page_size
         << " seed " << call.seed;
  const auto option = [&](const char* name, auto value) {
    if (value != decltype(value){}) stream << ' ' << name << '=' << value;
  };
  option("scale", call.scale);
  option("softcap", call.softcap);
  option("window", call.window);
  option("window_ahead", call.window_ahead);
  option("attention_chunk", call.attention_chunk);
  option("max_spans", call.max_spans());
  option("spans_in_window", call.spans_in_window);
  option("alibi", !call.alibi_slopes.empty());
  option("sinks", !call.sinks.empty());
  option("batch_invariant", call.batch_invariant);
  option("counters", call.counters);
  option("appends", call.appends);
  option("layout", static_cast<int>(cache.layout));
  option("page_gap", cache.page_gap);
  option("row_gap", cache.row_gap);
  if (cache.format == THRUD_FORMAT_FP8) {
    option("k_scales", cache.k_scale.size());
    option("v_scales", cache.v_scale.size());
  }
  option("offset", cache.packed() && !cache.key_offset.empty());
  option("gain", cache.packed() && !cache.key_gain.empty());
  option("value_gain", cache.packed() && !cache.value_gain.empty());
  option("rows_before", call.rows_before);
  option("rows_after", call.rows_after);
  option("token_gap", call.token_gap);
  option("head_gap", call.head_gap);
  option("no_q_starts", !call.q_starts);
  if (call.dtype) stream << " dtype=" << *call.dtype;
  if (call.out_dtype) stream << " out_dtype=" << *call.out_dtype;
  if (call.max_q_len) stream << " max_q_len=" << *call.max_q_len;
  stream << "\n  " << call.requests.size() << " requests (length:tokens, n = non-causal, [spans)):";
  for (size_t r = 0; r < call.requests.size() && r < 24; ++r) {
    print_request(stream, call.requests[r]);
  }
  return stream << (call.requests.size() > 24 ? " ..." : "");
}

}  // namespace thrud_test

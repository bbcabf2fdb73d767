#include "support/placement.h"

#include <algorithm>
#include <bit>
#include <climits>
#include <numeric>

#include "support/random.h"

namespace thrud_test {
namespace {

int pages_for(int tokens, int page_size) { return (tokens + page_size - 1) / page_size; }

// No row sees anything earlier. Without a tree, some row sees each position from here on.
int first_position(const Case& call, const Request& request) {
  const int start = std::max(request.length - request.tokens, 0);
  int first = call.window == 0 ? 0 : start - call.window + 1;
  if (call.attention_chunk != 0) first = std::max(first, start - start % call.attention_chunk);
  for (const Span& span : request.spans) {
    if (!call.spans_in_window && start < span.end) first = std::min(first, span.first);
  }
  return std::max(first, 0);
}

// False only for positions that no row sees.
std::vector<bool> seen_positions(const Request& request, int window) {
  std::vector<bool> seen(request.length, true);
  if (request.tree.empty()) return seen;
  const int start = request.length - request.tokens;
  int least_depth = INT_MAX;
  uint64_t shown = 0;
  for (int token = std::max(-start, 0); token < std::ssize(request.tree); ++token) {
    const auto bits = static_cast<uint64_t>(request.tree[token]);
    const int ancestors = request.tokens > 64 ? 1 : std::popcount(bits << (64 - request.tokens));
    least_depth = std::min(least_depth, std::max(ancestors - 1, 0));
    shown |= bits;
  }
  for (int position = 0; position < request.length && request.tokens > 0; ++position) {
    const int token = position - start;
    seen[position] = token < 0 ? window == 0 || least_depth - token < window
                               : token >= 64 || (shown >> token & 1) != 0;
  }
  return seen;
}

std::vector<int> page_ids(const Case& call) {
  if (!call.pages.empty()) return call.pages;
  int count = 1;
  for (const Request& request : call.requests) {
    count += pages_for(request.length, call.cache.page_size);
  }
  std::vector<int> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  Random random(call.seed);
  for (int i = 1; i < count; ++i) std::swap(ids[i], ids[random.between(0, i)]);
  return ids;
}

}  // namespace

Placement::Placement(const Case& call)
    : step(call.rows()), queries(call.rows()), step_slots(call.rows(), -1) {
  const int page_size = call.cache.page_size;
  const std::vector<int> ids = page_ids(call);
  num_pages = std::max(call.cache.num_pages, std::ranges::max(ids) + 1);
  int longest = std::max(call.max_length, 1);
  for (const Request& request : call.requests) longest = std::max(longest, request.length);
  max_pages = pages_for(longest, page_size);
  const int64_t stride = max_pages + call.table_gap;
  page_table.resize(call.requests.size() * stride);
  Random random(call.seed);
  for (int32_t& id : page_table) id = random.pick({-1, num_pages, INT_MAX, INT_MIN});

  size_t used = 0;
  int first_row = call.rows_before;
  for (int r = 0; r < std::ssize(call.requests); ++r) {
    const Request& request = call.requests[r];
    const int id = request.id < 0 ? r : request.id;
    const std::vector<bool> seen = seen_positions(request, call.window);
    const int start = request.length - request.tokens;

    // Whatever a tree hides, pages from the window's edge on must exist.
    const int edge = first_position(call, request);
    for (int position = edge; position < request.length && request.tokens > 0; ++position) {
      int32_t& page = page_table[r * stride + position / page_size];
      if (page < 0 || page >= num_pages) page = ids.at(used++);
      if (!seen[position]) continue;
      const int64_t slot = int64_t{page} * page_size + position % page_size;
      const int token = position - start;
      if (call.appends && token >= 0) {
        step[first_row + token] = {id, position};
        step_slots[first_row + token] = slot;
      } else {
        earlier.push_back({id, position});
        earlier_slots.push_back(slot);
      }
    }
    for (int token = 0; token < request.tokens; ++token) queries[first_row++] = {id, token};
  }
}

}  // namespace thrud_test

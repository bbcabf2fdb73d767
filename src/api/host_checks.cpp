#include "api/host_checks.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/mask.h"

namespace thrud::api {
namespace {

void check_value_gain(const Cache& cache) {
  if (cache.value_gain == nullptr) return;
  const int dim = cache.head.value_dim;
  const float* end = cache.value_gain + int64_t{cache.kv_heads} * dim;
  const float* bad =
      std::find_if(cache.value_gain, end, [](float gain) { return !std::isnormal(gain); });
  if (bad == end) return;
  const int64_t index = bad - cache.value_gain;
  fail(Fault::kInvalid, "cache.value_gain[", index / dim, "][", index % dim, "] is ", *bad,
       " but must be finite, and not 0 or subnormal");
}

void check_slopes(const AttentionProblem& problem) {
  const float* slopes = problem.rare.alibi_slopes;
  for (int head = 0; slopes != nullptr && head < problem.q.heads; ++head) {
    require(std::isfinite(slopes[head]), "alibi_slopes[", head, "] is ", slopes[head],
            " but must be finite");
  }
}

void check_q_starts(const AttentionProblem& problem) {
  if (problem.q_starts == nullptr) return;
  int previous = 0;
  for (int index = 0; index <= problem.requests; ++index) {
    const int start = problem.q_starts[index];
    require(start >= previous && start <= problem.q.tokens, "q_starts[", index, "] is ", start,
            " but must be from ", previous, " to q's ", problem.q.tokens, " tokens");
    previous = start;
  }
}

void check_request(const AttentionProblem& problem, const Request& request) {
  const int length = problem.seq_lens[request.index];
  require(length >= 0 && length <= problem.max_length, "seq_lens[", request.index, "] is ", length,
          " but must be from 0 to the ", problem.max_length, " tokens that the page_table covers");
  require(!request.broken, "tree_mask covers at most ", kMaxTreeTokens, " tokens, but request ",
          request.index, " has ", request.tokens);

  const Range seen = reach(problem, request, 0, request.tokens - 1);
  const int32_t* pages = problem.page_table + request.index * problem.page_table_stride;
  const int page_size = problem.cache.page_size;
  for (int index = seen.begin / page_size; index < ceil_div(seen.end, page_size); ++index) {
    require(problem.cache.holds_page(pages[index]), "page_table[", request.index, "][", index,
            "] is page id ", pages[index], " but the cache has ", problem.cache.num_pages,
            " pages");
  }
}

}  // namespace

void check_slots(const SlotProblem& problem) {
  if (problem.k.tokens == 0) return;  // Such a call may describe any device's memory.
  check_value_gain(problem.cache);
  for (int token = 0; token < problem.k.tokens; ++token) {
    const int64_t slot = problem.slot(token);
    require(problem.slots != nullptr || slot == kSkippedSlot || problem.cache.holds_slot(slot),
            "the page_table puts k[", token, "] on page id ", slot / problem.cache.page_size,
            " but the cache has ", problem.cache.num_pages, " pages");
    require(slot == kSkippedSlot || problem.cache.holds_slot(slot), "slots[", token, "] is ", slot,
            " but the cache has ", int64_t{problem.cache.num_pages} * problem.cache.page_size,
            " slots (-1 skips a token)");
  }
}

void check_requests(const AttentionProblem& problem) {
  check_value_gain(problem.cache);
  check_slopes(problem);
  check_q_starts(problem);
  for (int index = 0; index < problem.requests; ++index) {
    const Request request = load_request(problem, index);
    if (request.tokens > 0) check_request(problem, request);
  }
}

}  // namespace thrud::api

// The checked arguments of each operation, as the CPU and CUDA kernels receive them.
#pragma once

#include "core/cache.h"
#include "core/paths.h"
#include "core/tensor.h"

namespace thrud {

inline constexpr int kMaxTreeTokens = 64;

// Keeps sums of two positions, and rows of q, inside an int.
inline constexpr int kMaxLength = (1 << 30) - 1;

// What the choice of kernel and the size of a workspace may depend on.
struct AttentionShape {
  Format format;
  int32_t q_heads;
  int32_t kv_heads;
  HeadShape head;
  int32_t requests;
  int32_t tokens;
  bool batch_invariant;
  bool rare_masks = false;
};

// The masks and the bias that few models have. None goes with a tree.
struct RareMasks {
  const int32_t* spans;       // [requests, max_spans, 2].
  const float* alibi_slopes;  // May be null.
  int32_t max_spans;
  int32_t window_ahead;  // Of non-causal rows. kMaxLength if there is none.
  int32_t chunk;         // kMaxLength if there is none.
  bool spans_in_window;
  bool used;  // If not, they change nothing.
};

struct AttentionProblem {
  Cache cache;
  Tensor q;
  Tensor out;
  float* lse;  // May be null, as may q_starts, causal_flags, sinks and tree_mask.
  const int32_t* page_table;
  const int32_t* seq_lens;
  const int32_t* q_starts;
  const uint8_t* causal_flags;
  const float* sinks;
  const int64_t* tree_mask;
  int64_t page_table_stride;
  int32_t max_length;  // The tokens that a row of the page table covers, at most kMaxLength.
  int32_t requests;
  int32_t tokens_each;  // Without q_starts.
  Divisor group;        // Query heads for each KV head.
  int32_t window;       // kMaxLength if there is none.
  float scale;
  float softcap;  // 0 if there is none.
  bool causal;
  bool batch_invariant;
  RareMasks rare;

  [[nodiscard]] AttentionShape shape() const {
    return {cache.format, q.heads,  cache.kv_heads,  cache.head,
            requests,     q.tokens, batch_invariant, rare.used};
  }
};

// Where new tokens go when no slots are given: each request's are the last of its length.
struct RequestEnds {
  const int32_t* page_table;
  const int32_t* seq_lens;
  const int32_t* q_starts;  // May be null.
  int64_t page_table_stride;
  int32_t max_length;
  int32_t requests;
  int32_t tokens_each;  // Without q_starts.

  // Outside the cache, and never kSkippedSlot, if the page table names a page that is outside it.
  [[nodiscard]] THRUD_SHARED int64_t slot(int token, int page_size) const {
    if (requests == 0) return kSkippedSlot;
    const int request = q_starts == nullptr ? token / tokens_each : last_to_start_by(token);
    const int end = q_starts == nullptr ? (request + 1) * tokens_each : q_starts[request + 1];
    const bool owned = token < end && (q_starts == nullptr || q_starts[request] <= token);
    const int length = seq_lens[request];
    if (!owned || length > max_length || length < end - token) return kSkippedSlot;
    const int position = length - (end - token);
    const int page = page_table[request * page_table_stride + position / page_size];
    return int64_t{page} * page_size + (page < 0 ? 0 : position % page_size);
  }

 private:
  [[nodiscard]] THRUD_SHARED int last_to_start_by(int token) const {
    int low = 0;
    for (int high = requests; high - low > 1;) {
      mark<Path::kRare>();
      const int middle = (low + high) / 2;
      if (q_starts[middle] <= token) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

// thrud_append reads k and v, and thrud_read writes them.
struct SlotProblem {
  Cache cache;
  Tensor k;
  Tensor v;
  const int64_t* slots;  // Null only within thrud_attention, which then sets `ends`.
  RequestEnds ends;

  [[nodiscard]] THRUD_SHARED int64_t slot(int token) const {
    return slots != nullptr ? slots[token] : ends.slot(token, cache.page_size);
  }
};

struct MergeProblem {
  Tensor out_a;
  Tensor out_b;
  Tensor out;
  const float* lse_a;
  const float* lse_b;
  float* lse;  // May be null.
};

struct SumsProblem {
  Tensor q;
  Tensor k;
  double* sums;  // [3, kv_heads, head_dim]: of k, k^2 and q^2.
};

}  // namespace thrud

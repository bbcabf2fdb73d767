// The checked arguments of each operation, as the CPU and CUDA kernels receive them.
#pragma once

#include "core/cache.h"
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
  int32_t head_dim;
  int32_t requests;
  int32_t tokens;
  bool batch_invariant;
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

  [[nodiscard]] AttentionShape shape() const {
    return {cache.format, q.heads,  cache.kv_heads, cache.head_dim,
            requests,     q.tokens, batch_invariant};
  }
};

// thrud_append reads k and v, and thrud_read writes them.
struct SlotProblem {
  Cache cache;
  Tensor k;
  Tensor v;
  const int64_t* slots;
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

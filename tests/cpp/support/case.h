// One call of attention, as plain data.
#pragma once

#include <iosfwd>

#include "support/cache.h"

namespace thrud_test {

struct Span {
  int32_t first = 0;
  int32_t end = 0;
};

struct Request {
  int length = 0;
  int tokens = 1;
  bool causal = true;
  std::vector<int64_t> tree;  // A mask for each token. Give all requests one, or none.
  int id = -1;                // What its q, k and v follow from. -1: its place in the batch.
  std::vector<Span> spans;
};

struct Element {
  int request;   // Its id.
  int position;  // For q, the token of the step.
  int head;
  int channel;
  float noise;
};

using Values = std::function<float(const Element&)>;

Values constant(float value);
Values noise_times(float factor);
float position_of(const Element& element);

struct Case {
  CacheSpec cache;  // Gains pages if it has too few.
  int q_heads = 8;
  std::vector<Request> requests;
  Values q = noise_times(1);
  Values k = noise_times(1);
  Values v = noise_times(1);
  uint64_t seed = 0;

  float scale = 0;
  float softcap = 0;
  int window = 0;
  int window_ahead = 0;
  int attention_chunk = 0;
  bool spans_in_window = false;
  std::vector<float> alibi_slopes;
  std::vector<float> sinks;
  bool batch_invariant = false;

  // Nothing from here on may change the meaning of the call.
  std::optional<thrud_dtype> dtype;      // Of q, k and v. Default: the cache's.
  std::optional<thrud_dtype> out_dtype;  // Default: q's.
  std::optional<int> max_q_len;          // Default: the true one.
  int rows_before = 0;                   // Rows of q that no request owns.
  int rows_after = 0;
  int token_gap = 0;  // Of q and out.
  int head_gap = 0;
  int table_gap = 0;       // Unused entries after each row of the page table.
  int max_length = 0;      // The page table covers at least this.
  int span_slots = 0;      // Each request has at least this many spans, padded with empty ones.
  std::vector<int> pages;  // The ids to hand out, in order. Default: shuffled.
  bool q_starts = true;    // False: left out if the requests share the rows equally.
  bool counters = false;
  bool appends = false;  // The call itself stores the step's k and v.

  [[nodiscard]] int rows() const;
  [[nodiscard]] int first_row(int request) const;
  [[nodiscard]] int max_spans() const;
};

// The masks of a tree in which token j has parent parents[j], or -1 for none.
std::vector<int64_t> tree_of(const std::vector<int>& parents);

std::ostream& operator<<(std::ostream& stream, const Case& call);

}  // namespace thrud_test

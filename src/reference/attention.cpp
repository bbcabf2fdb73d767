#include "reference/attention.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <limits>
#include <span>
#include <vector>

#include "core/decode.h"

namespace thrud::reference {
namespace {

constexpr double kNoLogit = -std::numeric_limits<double>::infinity();

// One request's new tokens, and the positions that each of them sees.
class Step {
 public:
  Step(const AttentionProblem& problem, int request)
      : first_row_(problem.q_starts == nullptr ? request * problem.tokens_each
                                               : problem.q_starts[request]),
        tokens_(problem.q_starts == nullptr ? problem.tokens_each
                                            : problem.q_starts[request + 1] - first_row_),
        length_(problem.seq_lens[request]),
        window_(problem.window),
        causal_(problem.causal_flags == nullptr ? problem.causal
                                                : problem.causal_flags[request] != 0),
        tree_(problem.tree_mask == nullptr ? nullptr : problem.tree_mask + first_row_),
        rare_(problem.rare),
        spans_(rare_.spans + int64_t{request} * rare_.max_spans * 2, size_t{2} * rare_.max_spans) {}

  [[nodiscard]] int first_row() const { return first_row_; }
  [[nodiscard]] int tokens() const { return tokens_; }
  [[nodiscard]] int length() const { return length_; }

  [[nodiscard]] bool sees(int token, int position) const {
    const int own = start() + token;
    if (own < 0 && tree_ != nullptr) return false;
    const int behind = place(own) - place(position);
    const bool chunk_apart =
        rare_.chunk < kMaxLength && (own < 0 || own / rare_.chunk != position / rare_.chunk);
    const bool too_early = behind >= window_ || (behind > 0 && chunk_apart);
    if (share_a_span(own, position)) return !(rare_.spans_in_window && too_early);
    if (too_early || chunk_apart || (!causal_ && -behind >= rare_.window_ahead)) return false;
    if (tree_ != nullptr) return position < start() || shows(token, position - start());
    return !causal_ || position <= own;
  }

  [[nodiscard]] int distance(int token, int position) const {
    return std::abs(start() + token - position);
  }

  [[nodiscard]] bool any_token_sees(int position) const {
    for (int token = tokens_ - 1; token >= 0; --token) {
      if (sees(token, position)) return true;
    }
    return false;
  }

 private:
  [[nodiscard]] int start() const { return length_ - tokens_; }

  [[nodiscard]] bool shows(int token, int other) const { return (tree_[token] >> other & 1) != 0; }

  [[nodiscard]] bool share_a_span(int own, int position) const {
    for (size_t i = 0; own >= 0 && i < spans_.size(); i += 2) {
      if (spans_[i] <= std::min(own, position) && std::max(own, position) < spans_[i + 1]) {
        return true;
      }
    }
    return false;
  }

  // Where a position counts as being for the window: a tree's node sits at its depth.
  [[nodiscard]] int place(int position) const {
    if (tree_ == nullptr || position < start()) return position;
    const uint64_t step_bits = ~uint64_t{0} >> (kMaxTreeTokens - tokens_);
    const int shown = std::popcount(static_cast<uint64_t>(tree_[position - start()]) & step_bits);
    return start() + std::max(shown - 1, 0);
  }

  int first_row_;
  int tokens_;
  int length_;
  int window_;
  bool causal_;
  const int64_t* tree_;
  RareMasks rare_;
  std::span<const int32_t> spans_;
};

// A request's keys or values for one KV head. Pages that no token sees are not read.
class Rows {
 public:
  Rows(const AttentionProblem& problem, const Step& step, int request, int head, Part part)
      : dim_(problem.cache.stored.dim(part)), numbers_(dim_ * step.length(), NAN) {
    const Cache& cache = problem.cache;
    const int32_t* pages = problem.page_table + request * problem.page_table_stride;
#pragma omp parallel for if (step.length() >= 1024)
    for (int position = 0; position < step.length(); ++position) {
      const int page = pages[position / cache.page_size];
      if (!cache.holds_page(page) || !step.any_token_sees(position)) continue;
      const int64_t slot = int64_t{page} * cache.page_size + position % cache.page_size;
      decode_row(cache, part, cache.place(slot), head, &numbers_[dim_ * position]);
    }
  }

  [[nodiscard]] const double* at(int position) const { return &numbers_[dim_ * position]; }

 private:
  size_t dim_;
  std::vector<double> numbers_;
};

double logit_of(const AttentionProblem& problem, const double* query, const double* key) {
  double dot = 0;
#pragma omp simd reduction(+ : dot)
  for (int c = 0; c < problem.q.dim; ++c) dot += query[c] * key[c];
  const double logit = problem.scale * dot;
  return problem.softcap == 0 ? logit : problem.softcap * std::tanh(logit / problem.softcap);
}

double sink_of(const AttentionProblem& problem, int q_head) {
  return problem.sinks == nullptr ? kNoLogit : problem.sinks[q_head];
}

// Adds one row's result to `out`, which is zero, and returns its LSE.
double attend(const AttentionProblem& problem, const Step& step, const Rows& keys,
              const Rows& values, int token, int q_head, std::span<double> out) {
  double query[kMaxHeadDim];
  const uint8_t* q_row = problem.q.row(step.first_row() + token, q_head);
  for (int c = 0; c < problem.q.dim; ++c) query[c] = load_element(q_row, problem.q.dtype, c);

  const float* slopes = problem.rare.alibi_slopes;
  const double slope = slopes == nullptr ? 0 : slopes[q_head];

  // Weights are relative to the largest logit so far. The sink comes first, and has no value.
  double largest = sink_of(problem, q_head);
  double denominator = 1;
  for (int position = 0; position < step.length(); ++position) {
    if (!step.sees(token, position)) continue;
    const double logit =
        logit_of(problem, query, keys.at(position)) - slope * step.distance(token, position);
    if (logit > largest) {
      const double shrink = std::exp(largest - logit);
      for (double& x : out) x *= shrink;
      denominator *= shrink;
      largest = logit;
    }
    const double weight = std::exp(logit - largest);
    const double* value = values.at(position);
    for (size_t c = 0; c < out.size(); ++c) out[c] += weight * value[c];
    denominator += weight;
  }
  for (double& x : out) x /= denominator;
  return largest + std::log(denominator);
}

}  // namespace

void attention(const AttentionProblem& problem, double* out, double* lse) {
  const int64_t q_heads = problem.q.heads;
  const int64_t dim = problem.cache.head.value_dim;

  // Rows that no request owns keep these.
  std::fill_n(out, problem.q.tokens * q_heads * dim, 0.0);
  for (int64_t row = 0; lse != nullptr && row < problem.q.tokens * q_heads; ++row) {
    lse[row] = sink_of(problem, static_cast<int>(row % q_heads));
  }

  for (int request = 0; request < problem.requests; ++request) {
    const Step step(problem, request);
    if (step.tokens() <= 0) continue;
    for (int head = 0; head < problem.cache.kv_heads; ++head) {
      const Rows keys(problem, step, request, head, Part::kKey);
      const Rows values(problem, step, request, head, Part::kValue);
      const int rows = step.tokens() * problem.group;
#pragma omp parallel for schedule(dynamic) if (int64_t{rows} * step.length() >= 65536)
      for (int i = 0; i < rows; ++i) {
        const int token = i / problem.group;
        const int q_head = head * problem.group + i % problem.group;
        const int64_t row = (step.first_row() + token) * q_heads + q_head;
        const double row_lse = attend(problem, step, keys, values, token, q_head,
                                      {out + row * dim, static_cast<size_t>(dim)});
        if (lse != nullptr) lse[row] = row_lse;
      }
    }
  }
}

}  // namespace thrud::reference

// Which rows a request owns, and which positions each of them sees.
#pragma once

#include "core/problem.h"

namespace thrud {

struct Range {
  int begin;
  int end;

  [[nodiscard]] THRUD_SHARED int size() const { return end - begin; }
};

struct Request {
  int index;
  int first_token;  // Its rows of q.
  int tokens;
  int length;  // 0 if broken.
  bool causal;
  bool broken;  // Past a limit that only the device could check. Its output is NaN.

  // The position of the step's first token. Negative if the step is longer than the sequence.
  [[nodiscard]] THRUD_SHARED int step_start() const { return length - tokens; }
};

// What the caller's arrays say about a request.
struct RequestInputs {
  int length;
  int start;
  int end;
  int causal;

  [[nodiscard]] THRUD_SHARED bool same_as(const RequestInputs& other) const {
    return ((length ^ other.length) | (start ^ other.start) | (end ^ other.end) |
            (causal ^ other.causal)) == 0;
  }
};

THRUD_SHARED int start_of(const AttentionProblem& problem, int request) {
  return problem.q_starts == nullptr ? request * problem.tokens_each
                                     : load_fresh(problem.q_starts + request);
}

THRUD_SHARED RequestInputs read_request(const AttentionProblem& problem, int index) {
  const uint8_t* flags = problem.causal_flags;
  return {load_fresh(problem.seq_lens + index), start_of(problem, index),
          start_of(problem, index + 1),
          flags == nullptr ? static_cast<int>(problem.causal) : load_fresh(flags + index)};
}

// Whatever the arrays hold, the result stays inside q and the page table.
THRUD_SHARED Request request_from(const AttentionProblem& problem, int index,
                                  const RequestInputs& inputs) {
  const int first = clamped(inputs.start, 0, problem.q.tokens);
  const int tokens = clamped(inputs.end, first, problem.q.tokens) - first;
  const bool broken = inputs.length < 0 || inputs.length > problem.max_length ||
                      (problem.tree_mask != nullptr && tokens > kMaxTreeTokens);
  return {index, first, tokens, broken ? 0 : inputs.length, inputs.causal != 0, broken};
}

THRUD_SHARED Request load_request(const AttentionProblem& problem, int index) {
  return request_from(problem, index, read_request(problem, index));
}

// The tokens of q from the first request's to the last's. Nobody owns the others.
THRUD_SHARED Range owned_tokens(const AttentionProblem& problem) {
  const int begin = clamped(start_of(problem, 0), 0, problem.q.tokens);
  return {begin, clamped(start_of(problem, problem.requests), begin, problem.q.tokens)};
}

// Positions in [begin, end), less the step's tokens whose bits are set in `hidden`.
struct Visible {
  int begin;
  int end;
  uint64_t hidden;

  [[nodiscard]] THRUD_SHARED bool contains(int position, int step_start) const {
    const auto step = static_cast<uint32_t>(position - step_start);
    const uint64_t bit = step < kMaxTreeTokens ? uint64_t{1} << step : 0;
    // One test and no branch: the kernels do this for every score of an edge tile.
    const auto outside = static_cast<uint32_t>((position - begin) | (end - 1 - position)) >> 31;
    return ((hidden & bit) | outside) == 0;
  }
};

// A tree node's place for the window is its depth: the step's tokens that it sees, itself aside.
THRUD_SHARED int tree_depth(const AttentionProblem& problem, const Request& request, int token) {
  const uint64_t step = ~uint64_t{0} >> (kMaxTreeTokens - request.tokens);
  const auto bits = static_cast<uint64_t>(problem.tree_mask[request.first_token + token]);
  return greater(count_ones(bits & step) - 1, 0);
}

THRUD_SHARED Visible visible_to_node(const AttentionProblem& problem, const Request& request,
                                     int token) {
  auto shown = static_cast<uint64_t>(problem.tree_mask[request.first_token + token]);
  const int depth = tree_depth(problem, request, token);
  if (problem.window < request.tokens) {
    THRUD_KEEP_LOOP
    for (int other = 0; other < request.tokens; ++other) {
      mark<Path::kRare>();
      const int behind = depth - tree_depth(problem, request, other);
      if (behind >= problem.window || (!request.causal && -behind >= problem.window)) {
        shown &= ~(uint64_t{1} << other);
      }
    }
  }
  const int start = request.step_start();
  return {greater(lesser(start + depth - problem.window + 1, start), 0), request.length, ~shown};
}

// Lean CUDA kernels (plan/instances.h) never get a problem with rare masks. Their files say so,
// which makes them a quarter shorter.
THRUD_SHARED bool has_rare_masks([[maybe_unused]] const AttentionProblem& problem) {
#if defined(THRUD_LEAN_KERNELS) && defined(__CUDA_ARCH__)
  return false;
#else
  return problem.rare.used;
#endif
}

// What the row at `position` sees under the rare masks, before it is cut to the request's length.
// Neither end falls as the position rises, whatever the spans hold.
THRUD_SHARED_OUTLINED Range rare_reach(const AttentionProblem& problem, int request, bool causal,
                                       int position) {
  const RareMasks& rare = problem.rare;
  Range range{position - problem.window + 1, position + (causal ? 1 : rare.window_ahead)};
  if (rare.chunk < kMaxLength) {
    const int chunk_start = position < 0 ? -rare.chunk : position / rare.chunk * rare.chunk;
    range = {greater(range.begin, chunk_start), lesser(range.end, chunk_start + rare.chunk)};
  }
  if (request >= problem.requests) return range;  // A GPU's spare threads plan these too.
  const int32_t* span = rare.spans + int64_t{request} * rare.max_spans * 2;
  THRUD_KEEP_LOOP
  for (int i = 0; i < rare.max_spans; ++i, span += 2) {
    const Range own{span[0], span[1]};
    if (position < greater(own.begin, 0) || position >= own.end) continue;
    range.end = greater(range.end, own.end);
    if (!rare.spans_in_window) range.begin = lesser(range.begin, own.begin);
  }
  return range;
}

// The positions that tokens [first, last] of a request see between them: exactly, without a tree,
// and at most, with one.
THRUD_SHARED Range reach(const AttentionProblem& problem, const Request& request, int first,
                         int last) {
  const int start = request.step_start();
  if (has_rare_masks(problem)) {
    const Range earliest = rare_reach(problem, request.index, request.causal, start + first);
    const Range latest =
        first == last ? earliest : rare_reach(problem, request.index, request.causal, start + last);
    return {greater(earliest.begin, 0), clamped(latest.end, 0, request.length)};
  }
  const bool tree = problem.tree_mask != nullptr;
  // A step longer than its sequence puts tokens before position 0. Those of a tree see nothing.
  const int tree_ahead = start + last < 0 ? 0 : kMaxLength;
  const int plain_ahead = request.causal ? 1 : problem.window;
  const int begin = greater(start + (tree ? 0 : first) - problem.window + 1, 0);
  return {begin, clamped(start + last + (tree ? tree_ahead : plain_ahead), 0, request.length)};
}

// Positions that every one of tokens [first, last] sees, and that so need no mask. May be empty.
THRUD_SHARED Range seen_by_all(const AttentionProblem& problem, const Request& request, int first,
                               int last) {
  if (problem.tree_mask != nullptr) return {request.length - problem.window, request.step_start()};
  return {reach(problem, request, last, last).begin, reach(problem, request, first, first).end};
}

// What one token of a request sees.
template <Path kPath = Path::kUsual>
THRUD_SHARED Visible visible_to(const AttentionProblem& problem, const Request& request,
                                int token) {
  const Range range = reach(problem, request, token, token);
  Visible visible{range.begin, range.end, 0};
  rarely_if<kPath>(problem.tree_mask != nullptr && range.size() != 0,
                   [&] { visible = visible_to_node(problem, request, token); });
  return visible;
}

}  // namespace thrud

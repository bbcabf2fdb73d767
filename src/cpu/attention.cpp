// Attention's threads and workspace. The arithmetic is in vector/attend.h.
#include <limits>
#include <memory>

#include "cpu/kernels.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace thrud::cpu {
namespace {

// Each has half a MiB of workspace, and memory is saturated long before this many.
constexpr int kMaxWorkers = 128;

// While it lives, this thread rounds to nearest and flushes subnormal results to 0. A softmax makes
// many of those, too small to matter, and Intel's cores handle each in microcode.
class FloatMode {
#ifdef __x86_64__
 public:
  FloatMode() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON); }
  ~FloatMode() { _mm_setcsr(callers_); }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
  unsigned callers_ = _mm_getcsr();
#endif
};

Schedule make_schedule(const Options& options) {
  const int workers = lesser(options.threads, kMaxWorkers);
  return {.workers = workers,
          .row_tile = kRowTile,
          .min_rows = 1,
          .max_rows = std::numeric_limits<int32_t>::max(),
          .lead = 1,
          .largest_team = 1,
          .max_pieces = 16,
          .max_partial_rows = 256};
}

// Offsets from the workspace's first whole cache line, where the workers' scratch begins.
struct WorkspaceLayout {
  int64_t numerators;
  int64_t denominators;
  int64_t end;
};

WorkspaceLayout lay_out(const AttentionShape& shape, const Options& options) {
  const Schedule schedule = make_schedule(options);
  const int64_t rows = partial_rows(schedule, shape);
  const int64_t numerators = schedule.workers * kernels_for(options.set).scratch_bytes;
  const int64_t denominators = numerators + rows * shape.head.value_dim * int64_t{sizeof(float)};
  return {numerators, denominators, denominators + rows * int64_t{sizeof(Denominator)}};
}

uint8_t* first_whole_line(void* memory) {
  size_t space = kCacheLineBytes;
  return static_cast<uint8_t*>(std::align(kCacheLineBytes, 0, memory, space));
}

void write_unowned_rows(const AttentionProblem& problem, Range tokens) {
  const Tensor& out = problem.out;
  for (int token = tokens.begin; token < tokens.end; ++token) {
    for (int head = 0; head < out.heads; ++head) {
      memset(out.row(token, head), 0, static_cast<size_t>(out.dim) * bytes_of(out.dtype));
      if (problem.lse == nullptr) continue;
      problem.lse[int64_t{token} * out.heads + head] =
          problem.sinks == nullptr ? -INFINITY : problem.sinks[head];
    }
  }
}

}  // namespace

int64_t attention_workspace_bytes(const AttentionShape& shape, const Options& options) {
  return kCacheLineBytes + lay_out(shape, options).end;
}

void attention(const AttentionProblem& problem, void* workspace, const Options& options) {
  const Kernels& kernels = kernels_for(options.set);
  const Schedule schedule = with_costs_that_fit(make_schedule(options), problem);
  const WorkspaceLayout layout = lay_out(problem.shape(), options);
  uint8_t* const memory = first_whole_line(workspace);
  const Partials partials{reinterpret_cast<float*>(memory + layout.numerators),
                          reinterpret_cast<Denominator*>(memory + layout.denominators)};

  const Range owned = owned_tokens(problem);
  write_unowned_rows(problem, {0, owned.begin});
  write_unowned_rows(problem, {owned.end, problem.q.tokens});

  // Loops over workers, since OpenMP may give fewer threads than it was asked for.
#pragma omp parallel num_threads(schedule.workers)
  {
    [[maybe_unused]] const FloatMode mode;
    Piece piece{};
#pragma omp for schedule(static)
    for (int worker = 0; worker < schedule.workers; ++worker) {
      Cursor cursor = start_worker(problem, schedule, worker);
      while (cursor.next(problem, schedule, piece)) {
        kernels.attend(problem, piece, partials, memory + worker * kernels.scratch_bytes);
      }
    }
#pragma omp for schedule(static) nowait
    for (int worker = 0; worker < schedule.workers; ++worker) {
      Cursor cursor = start_worker(problem, schedule, worker);
      while (cursor.next(problem, schedule, piece)) {
        if (piece.count > 1 && piece.index == 0) kernels.merge_pieces(problem, piece, partials);
      }
    }
  }
}

}  // namespace thrud::cpu

// Writing tokens to a cache, and reading them back.
#include <omp.h>

#include "core/decode.h"
#include "cpu/kernels.h"

namespace thrud::cpu {
namespace {

bool worth_threads(const Tensor& rows) {
  return int64_t{rows.tokens} * rows.heads > kRowsWorthThreads;
}

}  // namespace

void append(const SlotProblem& problem, const Options& options) {
  const Kernels& kernels = kernels_for(options.set);
  const int heads = problem.cache.kv_heads;

  // One thread writes all of a block. Its tokens share cache lines, and a slot that is given twice
  // ends up holding the later token.
#pragma omp parallel num_threads(options.threads) if (worth_threads(problem.k))
  {
    const int threads = omp_get_num_threads();
    const int thread = omp_get_thread_num();
    for (int token = 0; token < problem.k.tokens; ++token) {
      const int64_t slot = problem.slot(token);
      if (slot == kSkippedSlot) continue;
      const auto first_head = static_cast<int>((slot / kBlockTokens + thread) % threads);
      for (int head = first_head; head < heads; head += threads) {
        kernels.append_row(problem, token, head);
      }
    }
  }
}

void read(const SlotProblem& problem, const Options& options) {
#pragma omp parallel for num_threads(options.threads) if (worth_threads(problem.k))
  for (int token = 0; token < problem.k.tokens; ++token) {
    for (int head = 0; head < problem.cache.kv_heads; ++head) {
      float row[kMaxHeadDim];
      read_row(problem.cache, Part::kKey, problem.slots, token, head, problem.k, row);
      read_row(problem.cache, Part::kValue, problem.slots, token, head, problem.v, row);
    }
  }
}

void expand(const ExpandProblem& problem, const Options& options) {
  const Kernels& kernels = kernels_for(options.set);
#pragma omp parallel for num_threads(options.threads) if (worth_threads(problem.k))
  for (int token = 0; token < problem.k.tokens; ++token) {
    const RowSource source = source_of_row(problem, token);
    for (int head = 0; head < problem.cache.kv_heads; ++head) {
      kernels.expand_row(problem, source, token, head);
    }
  }
}

void plain_read(const void* data, int64_t bytes, const Options& options) {
  const Kernels& kernels = kernels_for(options.set);
  const auto* start = static_cast<const uint8_t*>(data);
  const int64_t lines = bytes / kCacheLineBytes;
  uint32_t checksum = bytes % kCacheLineBytes == 0 ? 0 : start[bytes - 1];
#pragma omp parallel for num_threads(options.threads) reduction(^ : checksum)
  for (int part = 0; part < options.threads; ++part) {
    const int64_t first = lines * part / options.threads;
    const int64_t end = lines * (part + 1) / options.threads;
    checksum ^= kernels.read_lines(start + first * kCacheLineBytes, end - first);
  }
  [[maybe_unused]] const volatile uint32_t keeps_the_reads = checksum;
}

}  // namespace thrud::cpu

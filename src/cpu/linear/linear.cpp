#include <algorithm>
#include <vector>

#include "cpu/linear/kernels.h"

namespace thrud::cpu {
namespace {

// Waking threads costs about as much as this many multiply-adds.
constexpr int64_t kWorkWorthThreads = 1 << 17;

struct alignas(kCacheLineBytes) Line {
  uint8_t bytes[kCacheLineBytes];
};

const LinearKernel& kernel_for([[maybe_unused]] const LinearProblem& problem,
                               [[maybe_unused]] InstructionSet set,
                               [[maybe_unused]] bool row_invariant) {
#ifdef __x86_64__
  if (set == InstructionSet::kAvx2) return avx2_linear();
  if (set == InstructionSet::kAvx512 || set == InstructionSet::kAvx512Vbmi) {
    const bool pairs = problem.dtype == Dtype::kBf16 &&
                       values_per_scale_word(problem.weight.format) == 0 &&
                       __builtin_cpu_supports("avx512bf16");
    if (!pairs) return avx512_linear();
    // For so few rows, codes are better decoded into registers than into tiles.
    const bool direct = problem.weight.format != WeightFormat::kPlain &&
                        problem.rows <= kDirectXRows && !row_invariant;
    return !direct && may_use_amx() ? amx_linear() : avx512_bf16_linear();
  }
#endif
  return portable_linear();
}

// `sums` has both halves of each row, in float32.
void write_gated(const LinearProblem& problem, const float* sums, const Options& options) {
  const int columns = problem.columns();
#pragma omp parallel for num_threads(options.threads) if (problem.rows > 1)
  for (int row = 0; row < problem.rows; ++row) {
    const float* halves = sums + int64_t{row} * problem.weight.n;
    for (int n = 0; n < columns; ++n) {
      float y = halves[n] / (1 + std::exp(-halves[n])) * halves[columns + n];
      if (problem.residual.data != nullptr)
        y += load_element(problem.residual.row(row), problem.dtype, n);
      store_element(problem.out.row(row), problem.dtype, n, y);
    }
  }
}

}  // namespace

void linear(const LinearProblem& problem, bool row_invariant, const Options& options) {
  const LinearKernel& kernel = kernel_for(problem, options.set, row_invariant);
  const Weight& weight = problem.weight;

  // An odd number of lines keeps the rows in different sets of the cache.
  const int64_t lines = ceil_div(weight.k * kernel.operand_bytes, kCacheLineBytes) | 1;
  const int groups = ceil_div(std::min(problem.rows, kLinearXRows), kernel.row_multiple);
  std::vector<Line> memory(lines * groups * kernel.row_multiple);
  const WrittenRows prepared{memory.front().bytes, lines * kCacheLineBytes};

  std::vector<float> before_gate(
      problem.gated ? int64_t{std::min(problem.rows, kLinearXRows)} * weight.n : 0);

  const int panels = ceil_div(weight.n, kPanelRows);
  for (int first = 0; first < problem.rows; first += kLinearXRows) {
    LinearProblem part = problem.slice(first, kLinearXRows);
    if (problem.gated) {
      part.out = {reinterpret_cast<uint8_t*>(before_gate.data()),
                  weight.n * int64_t{sizeof(float)}};
      part.residual = {};
    }
    for (int row = 0; row < part.rows; ++row) kernel.prepare_row(part, row, prepared);

    const int64_t work = int64_t{weight.n} * weight.k * part.rows;
    const auto shares = static_cast<int>(
        std::clamp<int64_t>(work / kWorkWorthThreads, 1, std::min(options.threads, panels)));
    const auto first_row_of = [&](int64_t share) {
      return std::min(static_cast<int>(share * panels / shares) * kPanelRows, weight.n);
    };
#pragma omp parallel for num_threads(options.threads) if (shares > 1)
    for (int share = 0; share < shares; ++share) {
      kernel.multiply(part, {prepared.data, prepared.stride}, first_row_of(share),
                      first_row_of(share + 1));
    }
    if (problem.gated) write_gated(problem.slice(first, kLinearXRows), before_gate.data(), options);
  }
}

void quantize(const QuantizeProblem& problem, const Options& options) {
#pragma omp parallel for num_threads(options.threads) if (problem.n > kRowsWorthThreads)
  for (int row = 0; row < problem.n; ++row) {
    const uint8_t* source = problem.source.row(row);
    uint32_t largest = 0;
    for (int k = 0; k < problem.k; ++k) {
      largest = greater(largest, magnitude_bits(load_element(source, problem.dtype, k)));
    }
    const float scale = problem.scales[row] = row_scale(problem.format, largest);
    for (int k = 0; k < problem.k; ++k) {
      problem.codes.row(row)[k] =
          weight_code(problem.format, load_element(source, problem.dtype, k), scale);
    }
  }
}

}  // namespace thrud::cpu

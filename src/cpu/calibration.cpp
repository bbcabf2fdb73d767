// The sums that a calibration is fitted from, and the fit.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/cpu.h"

namespace thrud::cpu {
namespace {

// One KV head's part of the [3, kv_heads, head_dim] sums.
template <class Double>
struct HeadSums {
  Double* keys;
  Double* key_squares;
  Double* query_squares;

  HeadSums(Double* sums, int kv_heads, int head_dim, int head)
      : keys(sums + int64_t{head} * head_dim),
        key_squares(keys + int64_t{kv_heads} * head_dim),
        query_squares(key_squares + int64_t{kv_heads} * head_dim) {}
};

// Reorders the values.
double median(double* values, int count) {
  std::sort(values, values + count);
  return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

// The gain sqrt(std(k) / rms(q)) gives a channel the same spread in k and in q. A channel that is
// nearly dead in the sample would get an extreme gain, and swamp the others when it wakes. So each
// takes the typical gain, as far as that keeps both its spreads under a limit.
void fit_head(const HeadSums<const double>& sums, int head_dim, double keys, double queries,
              float* offset, float* gain) {
  constexpr double kLeastSpread = 1e-6;
  double key_std[kMaxHeadDim];
  double query_rms[kMaxHeadDim];
  double balanced_gains[kMaxHeadDim] = {};
  double mean_product = 0;
  for (int c = 0; c < head_dim; ++c) {
    const double mean = sums.keys[c] / keys;
    const double variance =
        std::max(sums.key_squares[c] - mean * sums.keys[c], 0.0) / std::max(keys - 1, 1.0);
    offset[c] = static_cast<float>(mean);
    key_std[c] = std::max(std::sqrt(variance), kLeastSpread);
    query_rms[c] =
        std::max(std::sqrt(std::max(sums.query_squares[c], 0.0) / queries), kLeastSpread);
    balanced_gains[c] = std::sqrt(key_std[c] / query_rms[c]);
    mean_product += key_std[c] * query_rms[c] / head_dim;
  }
  const double typical_gain = median(balanced_gains, head_dim);
  for (int c = 0; c < head_dim; ++c) {
    const double limit = std::sqrt(std::max(key_std[c] * query_rms[c], mean_product / 4));
    gain[c] = static_cast<float>(clamped(typical_gain, key_std[c] / limit, limit / query_rms[c]));
  }
}

// A row has one scale, so a few large channels coarsen all the others. In a head where they make up
// most of a row, each channel over twice the typical size is brought down to about that size.
void fit_value_head(const double* squares, int head_dim, float* gain) {
  constexpr double kHarmfulMeanSquare = 8;  // Over the median channel's.
  double sorted[kMaxHeadDim];
  std::copy_n(squares, head_dim, sorted);
  const double typical = median(sorted, head_dim);
  const double mean = std::accumulate(squares, squares + head_dim, 0.0) / head_dim;
  std::fill_n(gain, head_dim, 1.0F);
  if (typical <= 0 || mean < kHarmfulMeanSquare * typical) return;
  for (int c = 0; c < head_dim; ++c) {
    const double octaves = std::log2(squares[c] / typical) / 2;
    if (octaves > 1) gain[c] = static_cast<float>(std::exp2(std::min(std::round(octaves), 14.0)));
  }
}

}  // namespace

void add_sums(const SumsProblem& problem, const Options& options) {
  const Tensor& q = problem.q;
  const Tensor& k = problem.k;
  const int group = q.heads / k.heads;
#pragma omp parallel for num_threads(options.threads)
  for (int head = 0; head < k.heads; ++head) {
    const HeadSums<double> sums(problem.sums, k.heads, k.dim, head);
    for (int token = 0; token < k.tokens; ++token) {
      for (int c = 0; c < k.dim; ++c) {
        const double x = load_element(k.row(token, head), k.dtype, c);
        sums.keys[c] += x;
        sums.key_squares[c] += x * x;
      }
    }
    for (int token = 0; token < q.tokens; ++token) {
      for (int q_head = head * group; q_head < (head + 1) * group; ++q_head) {
        for (int c = 0; c < k.dim; ++c) {
          const double x = load_element(q.row(token, q_head), q.dtype, c);
          sums.query_squares[c] += x * x;
        }
      }
    }
  }
}

void fit_calibration(const double* sums, int kv_heads, int head_dim, int64_t key_count,
                     int64_t query_count, float* offset, float* gain) {
  for (int head = 0; head < kv_heads; ++head) {
    const int64_t first = int64_t{head} * head_dim;
    fit_head({sums, kv_heads, head_dim, head}, head_dim, static_cast<double>(key_count),
             static_cast<double>(query_count), offset + first, gain + first);
  }
}

void fit_value_gain(const double* sums, int kv_heads, int head_dim, float* gain) {
  for (int head = 0; head < kv_heads; ++head) {
    const HeadSums<const double> own(sums, kv_heads, head_dim, head);
    fit_value_head(own.key_squares, head_dim, gain + int64_t{head} * head_dim);
  }
}

}  // namespace thrud::cpu

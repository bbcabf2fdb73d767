// The end of a pass. A thread keeps to one column of the output, and adds up the warps' sums.
#pragma once

#include "cuda/linear/copy.cuh"
#include "cuda/linear/ring.cuh"
#include "cuda/ptx/math.cuh"

namespace thrud::cuda::projection {

template <class Codec>
class OutputColumn {
 public:
  THRUD_DEVICE OutputColumn(const Job& job, const Ring& ring)
      : job_(job),
        thread_(static_cast<int>(ptx::here(ptx::thread_index()))),
        first_row_(ring.first_row()),
        live_(column() < ring.rows()) {}

  // When a pass begins. There are no registers to hold the values until it ends.
  THRUD_DEVICE void prefetch() const {
    if (has_bias()) ptx::prefetch_line(bias_address());
    if (has_scale()) ptx::prefetch_line(scale_address());
  }

  THRUD_DEVICE void load() {
    if (has_bias()) bias_ = __ldcg(bias_address());
    if (has_scale()) scale_ = __ldcg(scale_address());
  }

  // `sums` is [part][row of x][weight row], for `count` rows of x from first_x_row on.
  THRUD_DEVICE void write(const float* sums, int first_x_row, int count) const {
    if (!live_) return;
    const int step = kSummingThreads >> column_bits();
    int row = thread_ >> column_bits();
#pragma unroll 1
    for (; row + (kBatch - 1) * step < count; row += kBatch * step) {
      write_rows<kBatch>(sums, first_x_row, row, step);
    }
#pragma unroll 1
    for (; row < count; row += step) write_rows<1>(sums, first_x_row, row, step);
  }

 private:
  static constexpr int kBatch = 4;  // Rows whose loads are in flight together.

  template <int kCount>
  THRUD_DEVICE void write_rows(const float* sums, int first_x_row, int row, int step) const {
    const LinearProblem& problem = job_.problem;
    const int n = first_row_ + column();
    const int pitch = job_.tiles.sum_pitch();
    uint32_t residuals[kCount] = {};
    if (problem.residual.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        residuals[i] = fresh(problem.residual.row(first_x_row + row + i * step), n);
      }
    }
    float totals[kCount] = {};
    sums += row * pitch + column();
    const int part_pitch = lesser(job_.tiles.x_rows, kSumRows) * pitch;
    constexpr int kAtOnce = kBatch / kCount;
#pragma unroll kAtOnce
    for (int part = 0; part < job_.tiles.split; ++part) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) totals[i] += sums[part * part_pitch + i * step * pitch];
    }
    uint8_t* out = problem.out.row(first_x_row + row);
#pragma unroll
    for (int i = 0; i < kCount; ++i, out += step * problem.out.stride) {
      const float y = fmaf(totals[i] * Codec::kFactor, scale_, widen(bias_)) + widen(residuals[i]);
      reinterpret_cast<uint16_t*>(out)[n] = static_cast<uint16_t>(ptx::pack(Codec::kType, y, 0));
    }
  }

  static THRUD_DEVICE uint32_t fresh(const uint8_t* row, int n) {
    return __ldcg(reinterpret_cast<const uint16_t*>(row) + n);
  }

  static THRUD_DEVICE float widen(uint32_t code) { return ptx::unpack(Codec::kType, code).x; }

  [[nodiscard]] THRUD_DEVICE bool has_bias() const { return live_ && job_.problem.bias != nullptr; }
  [[nodiscard]] THRUD_DEVICE bool has_scale() const {
    return Codec::kBits < 16 && live_ && job_.problem.weight.scales != nullptr;
  }

  [[nodiscard]] THRUD_DEVICE const uint16_t* bias_address() const {
    return reinterpret_cast<const uint16_t*>(job_.problem.bias) + first_row_ + column();
  }
  [[nodiscard]] THRUD_DEVICE const float* scale_address() const {
    const Weight& weight = job_.problem.weight;
    return weight.scales + (first_row_ + column()) * weight.scale_stride;
  }

  [[nodiscard]] THRUD_DEVICE int column_bits() const { return floor_log2(2 * job_.tiles.rows - 1); }
  [[nodiscard]] THRUD_DEVICE int column() const { return thread_ & ((1 << column_bits()) - 1); }

  const Job& job_;
  int thread_;
  int first_row_;
  bool live_;
  uint32_t bias_ = 0;
  float scale_ = 1;
};

}  // namespace thrud::cuda::projection

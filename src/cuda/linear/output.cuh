// The end of a pass. A thread keeps to one column of the output, and adds up the warps' sums.
#pragma once

#include "cuda/linear/ring.cuh"
#include "cuda/ptx/math.cuh"

namespace thrud::cuda::projection {

template <class Codec>
class OutputColumn {
 public:
  // Made when a pass begins, so that its scale and bias have arrived by the end.
  THRUD_DEVICE OutputColumn(const Job& job, const LinearTiles& tiles, int first_row, int rows)
      : job_(job), tiles_(tiles), first_row_(first_row), live_(column() < rows) {
    const LinearProblem& problem = job.problem;
    const int n = first_row + column();
    if (live_ && problem.bias != nullptr) bias_ = fresh(problem.bias, n);
    if constexpr (Codec::kBits < 16) {
      const Weight& weight = problem.weight;
      if (live_ && weight.scales != nullptr)
        scale_ = __ldcg(weight.scales + n * weight.scale_stride);
    }
  }

  // `sums` is [part][row of x][weight row], for `count` rows of x from first_x_row on.
  THRUD_DEVICE void write(const float* sums, int first_x_row, int count) const {
    if (!live_) return;
    const LinearProblem& problem = job_.problem;
    const int n = first_row_ + column();
    const int pitch = tiles_.sum_pitch();
    const int part_pitch = lesser(tiles_.x_rows, kSumRows) * pitch;
    const int step = kLinearThreads >> column_bits();
#pragma unroll 1
    for (int first = ptx::thread_index() >> column_bits(); first < count; first += kBatch * step) {
      uint32_t residuals[kBatch] = {};
      float totals[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * step;
        if (problem.residual.data != nullptr && row < count) {
          residuals[i] = fresh(problem.residual.row(first_x_row + row), n);
        }
      }
#pragma unroll 2
      for (int part = 0; part < tiles_.split; ++part) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          totals[i] +=
              sums[part * part_pitch + lesser(first + i * step, count - 1) * pitch + column()];
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int row = first + i * step;
        const float y =
            fmaf(totals[i] * Codec::kFactor, scale_, widen(bias_)) + widen(residuals[i]);
        if (row < count) {
          reinterpret_cast<uint16_t*>(problem.out.row(first_x_row + row))[n] =
              static_cast<uint16_t>(ptx::pack(Codec::kType, y, 0));
        }
      }
    }
  }

 private:
  static constexpr int kBatch = 4;  // Rows whose loads are in flight together.

  static THRUD_DEVICE uint32_t fresh(const uint8_t* row, int n) {
    return __ldcg(reinterpret_cast<const uint16_t*>(row) + n);
  }

  static THRUD_DEVICE float widen(uint32_t code) { return ptx::unpack(Codec::kType, code).x; }

  [[nodiscard]] THRUD_DEVICE int column_bits() const { return floor_log2(2 * tiles_.rows - 1); }
  [[nodiscard]] THRUD_DEVICE int column() const {
    return ptx::thread_index() & ((1 << column_bits()) - 1);
  }

  const Job& job_;
  const LinearTiles& tiles_;
  int first_row_;
  bool live_;
  uint32_t bias_ = 0;
  float scale_ = 1;
};

}  // namespace thrud::cuda::projection

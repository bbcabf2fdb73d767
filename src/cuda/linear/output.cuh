// The end of a pass. A thread keeps to one column of the output, and adds up the warps' sums.
#pragma once

#include "cuda/linear/copy.cuh"
#include "cuda/linear/ring.cuh"
#include "cuda/ptx/math.cuh"

namespace thrud::cuda::projection {

// Brings into L2 what OutputColumn reads. Much earlier, the weight would push it out again.
THRUD_DEVICE void prefetch_for_output(const Job& job, const Ring& ring) {
  constexpr int kScalesInLine = 32;
  const Weight& weight = job.problem.weight;
  ring.for_weight_rows([&](RowRun rows) {
    const int64_t n = rows.first + lesser(ptx::lane_index() * kScalesInLine, rows.count - 1);
    if (job.problem.bias != nullptr) ptx::prefetch_line(job.problem.bias + 2 * n);
    if (weight.scales != nullptr) ptx::prefetch_line(weight.scales + n * weight.scale_stride);
  });
}

// The sums are float4s, each for a quad of x's rows: [part of K][quad][row of the weight].
template <class Codec>
class OutputColumn {
 public:
  THRUD_DEVICE OutputColumn(const Job& job, const Ring& ring) : job_(job) {
    const auto thread = static_cast<int>(ptx::here(ptx::thread_index()));
    const int quad = thread / job.pass_columns;
    const int column = thread - quad * job.pass_columns;
    const bool live = column < ring.columns() && quad < job.quads_at_once;
    place_ = static_cast<int>(ptx::here(quad * job.stage.sum_pitch + column));
    first_row_ = static_cast<int>(ptx::here(live ? kQuad * quad : kWideXRows));
    n_ = static_cast<int>(ptx::here(ring.first_column() + column));
    if (!live) return;
    first_.load(job.problem, n_);
    if (job.problem.gated) up_.load(job.problem, job.problem.columns() + n_);
  }

  // For `count` rows of x from first_x_row on.
  THRUD_DEVICE void write(const float4* sums, int first_x_row, int count) const {
    sums += place_;
#pragma unroll 1
    for (int row = first_row_; row < count; row += kQuad * job_.quads_at_once) {
      write_quad(sums, first_x_row + row, count - row);
      sums += job_.quads_at_once * job_.stage.sum_pitch;
    }
  }

 private:
  // What turns the sums with one row of the weight into that row's y.
  struct ScaleAndBias {
    float scale = 1;
    uint32_t bias = 0;

    THRUD_DEVICE void load(const LinearProblem& problem, int n) {
      const Weight& weight = problem.weight;
      if (problem.bias != nullptr) bias = fresh(problem.bias, n);
      if (Codec::kFormat != WeightFormat::kPlain && weight.scales != nullptr) {
        scale = __ldcg(weight.scales + int64_t{n} * weight.scale_stride);
      }
    }
  };

  THRUD_DEVICE void add_up(float (&y)[kQuad], const float4* sums, const ScaleAndBias& by) const {
    float4 total = *sums;
#pragma unroll 3
    for (int part = 1; part < job_.parts; ++part) {
      const float4 more = *(sums += job_.part_pitch);
      total = {total.x + more.x, total.y + more.y, total.z + more.z, total.w + more.w};
    }
#pragma unroll
    for (int i = 0; i < kQuad; ++i)
      y[i] = fmaf((&total.x)[i] * Codec::kFactor, by.scale, widen(by.bias));
  }

  THRUD_DEVICE void write_quad(const float4* sums, int row, int count) const {
    const LinearProblem& problem = job_.problem;
    uint32_t residuals[kQuad] = {};
    if (problem.residual.data != nullptr) {
#pragma unroll
      for (int i = 0; i < kQuad; ++i) {
        if (i < count) residuals[i] = fresh(problem.residual.row(row + i), n_);
      }
    }
    float y[kQuad];
    add_up(y, sums, first_);
    if (problem.gated) {
      float up[kQuad];
      add_up(up, sums + job_.pass_columns, up_);
#pragma unroll
      for (int i = 0; i < kQuad; ++i) y[i] = __fmul_rn(silu(y[i]), up[i]);
    }
    uint8_t* out = problem.out.row(row) + int64_t{2} * n_;
#pragma unroll
    for (int i = 0; i < kQuad; ++i, out += problem.out.stride) {
      const auto code =
          static_cast<uint16_t>(ptx::pack(Codec::kType, y[i] + widen(residuals[i]), 0));
      if (i < count) *reinterpret_cast<uint16_t*>(out) = code;
    }
  }

  static THRUD_DEVICE float silu(float x) {
    return quick_quotient(x, 1 + ptx::exp2_fast(-kLog2E * x));
  }

  static THRUD_DEVICE uint32_t fresh(const uint8_t* row, int n) {
    return __ldcg(reinterpret_cast<const uint16_t*>(row) + n);
  }

  static THRUD_DEVICE float widen(uint32_t code) { return ptx::unpack(Codec::kType, code).x; }

  const Job& job_;
  int place_;      // Among the sums.
  int first_row_;  // Past them all if the thread has no column.
  int n_;
  ScaleAndBias first_;
  ScaleAndBias up_;
};

}  // namespace thrud::cuda::projection

// A context's device: its own checks, its choice of kernel, and the way to its kernels.
#pragma once

#include <memory>
#include <string>

#include "core/expand.h"
#include "core/linear.h"
#include "core/problem.h"
#include "thrud/thrud.h"

namespace thrud::api {

class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  virtual ~Device() = default;

  // Apart from running, so that a refused call that would also append changes nothing.
  virtual void check_append(const SlotProblem& problem) const = 0;
  virtual void check_attention(const AttentionProblem& problem) const = 0;

  [[nodiscard]] virtual int64_t workspace_bytes(const AttentionShape& shape) const = 0;
  [[nodiscard]] virtual std::string kernel_name(const AttentionShape& shape) const = 0;

  virtual void append(const SlotProblem& problem) const = 0;
  virtual void attention(const AttentionProblem& problem, int max_q_len) const = 0;
  virtual void read(const SlotProblem& problem) const = 0;
  virtual void expand(const ExpandProblem& problem) const = 0;
  virtual void merge(const MergeProblem& problem) const = 0;
  virtual void add_sums(const SumsProblem& problem) const = 0;
  virtual void plain_read(const void* data, int64_t bytes) const = 0;

  virtual void linear(const LinearProblem& problem, const LinearSettings& settings) const = 0;
  virtual void quantize(const QuantizeProblem& problem) const = 0;

  virtual void linear_overlapped(const OverlappedProblem& problem,
                                 const LinearSettings& settings) const {
    linear(problem.first, settings);
    linear(problem.second, {0, 0, 0, 0, settings.row_invariant});
  }
};

std::unique_ptr<Device> open_cpu(const thrud_context& context);

// The GPU is the calling thread's current one for as long as the result lives.
std::unique_ptr<Device> open_cuda(const thrud_context& context);

}  // namespace thrud::api

#include <array>
#include <string_view>

#include "api/device.h"
#include "api/expand_arguments.h"
#include "api/host_checks.h"
#include "core/error.h"
#include "cpu/cpu.h"
#include "cpu/linear/linear.h"

namespace thrud::api {
namespace {

constexpr int kMaxThreads = 1024;

// In the order of cpu::InstructionSet, which is also slowest first.
constexpr std::array<std::string_view, 5> kSetNames{"portable", "avx2", "avx512", "avx512vbmi",
                                                    "neon"};

cpu::InstructionSet choose_set(const char* wanted) {
  for (int index = kSetNames.size() - 1; index >= 0; --index) {
    const auto set = static_cast<cpu::InstructionSet>(index);
    if (wanted != nullptr && kSetNames[index] != wanted) continue;
    if (cpu::supports(set)) return set;
    if (wanted != nullptr) fail(Fault::kUnsupported, "this processor cannot run platform ", wanted);
  }
  fail(Fault::kInvalid, "platform \"", wanted,
       "\" is not a CPU's (portable, avx2, avx512 or avx512vbmi; on Arm, portable or neon)");
}

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(const thrud_context& context)
      : options_{choose_set(context.platform), context.threads != 0
                                                   ? context.threads
                                                   : lesser(cpu::default_threads(), kMaxThreads)},
        workspace_(context.workspace) {}

  void check_append(const SlotProblem& problem) const override { check_slots(problem); }
  void check_attention(const AttentionProblem& problem) const override { check_requests(problem); }

  [[nodiscard]] int64_t workspace_bytes(const AttentionShape& shape) const override {
    return cpu::attention_workspace_bytes(shape, options_);
  }

  [[nodiscard]] std::string kernel_name(const AttentionShape& shape) const override {
    return std::string("cpu ") + std::string(kSetNames[static_cast<int>(options_.set)]) + ", " +
           format_info(shape.format).name + " " + head_name(shape.head) + ", " +
           std::to_string(options_.threads) + (options_.threads == 1 ? " thread" : " threads");
  }

  void append(const SlotProblem& problem) const override { cpu::append(problem, options_); }

  void attention(const AttentionProblem& problem, int /*max_q_len*/) const override {
    cpu::attention(problem, workspace_, options_);
  }

  void read(const SlotProblem& problem) const override {
    check_slots(problem);
    cpu::read(problem, options_);
  }

  void expand(const ExpandProblem& problem) const override {
    check_spans(problem);
    cpu::expand(problem, options_);
  }

  void merge(const MergeProblem& problem) const override { cpu::merge(problem, options_); }
  void add_sums(const SumsProblem& problem) const override { cpu::add_sums(problem, options_); }

  void plain_read(const void* data, int64_t bytes) const override {
    cpu::plain_read(data, bytes, options_);
  }

  void linear(const LinearProblem& problem, const LinearSettings& settings) const override {
    cpu::linear(problem, settings.row_invariant, options_);
  }

  void quantize(const QuantizeProblem& problem) const override { cpu::quantize(problem, options_); }

 private:
  cpu::Options options_;
  void* workspace_;
};

}  // namespace

std::unique_ptr<Device> open_cpu(const thrud_context& context) {
  require(context.threads >= 0 && context.threads <= kMaxThreads, "context.threads is ",
          context.threads, " but must be 0 to ", kMaxThreads);
  return std::make_unique<CpuDevice>(context);
}

}  // namespace thrud::api

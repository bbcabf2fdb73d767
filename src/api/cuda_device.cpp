#include <cstdlib>

#include "api/arguments.h"
#include "api/device.h"
#include "api/switches.h"
#include "cuda/cuda.h"
#include "cuda/linear/linear.h"
#include "plan/attention_plan.h"
#include "plan/linear_plan.h"

namespace thrud::api {
namespace {

constexpr int kHopper = 90;
constexpr int kMaxSmCount = THRUD_COUNTER_COUNT / 4;

platform::Platform choose_platform(const cuda::DeviceInfo& info, const char* wanted) {
  if (wanted == nullptr) {
    return platform::for_device(info.capability, info.shared_per_block, info.shared_per_sm);
  }
  const platform::Platform* row = platform::find(wanted);
  if (row == nullptr) {
    std::string names;
    for (const platform::Platform& known : platform::known()) {
      if (platform::find(known.name) == &known)
        names.append(names.empty() ? "" : ", ").append(known.name);
    }
    fail(Fault::kInvalid, "platform \"", wanted, "\" is not a known GPU (", names, ")");
  }
  platform::Platform chosen = *row;
  chosen.shared_per_block = std::min(chosen.shared_per_block, info.shared_per_block);
  return chosen;
}

Gpu choose_gpu(const cuda::DeviceInfo& info, const thrud_context& context) {
  if (info.code_capability == 0) {
    const bool too_old = info.capability < platform::known().front().capability;
    fail(Fault::kUnsupported, "this build of Thrud has code for CUDA architectures ",
         THRUD_CUDA_ARCHITECTURES, ", and none for the ", info.name, " (sm_", info.capability,
         "); ",
         too_old ? "Thrud needs sm_80 or later"
                 : "build it again with THRUD_CUDA_ARCHS=" + std::to_string(info.capability));
  }
  require(context.sm_count >= 0 && context.sm_count <= kMaxSmCount, "context.sm_count is ",
          context.sm_count, " but must be 0 to ", kMaxSmCount);
  return {choose_platform(info, context.platform),
          context.sm_count != 0 ? context.sm_count : std::min(info.sm_count, kMaxSmCount),
          info.wgmma, has_rings(info.code_capability)};
}

bool uses_dependent_launch(const cuda::DeviceInfo& info) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): it is read once.
  static const bool allowed = allows_dependent_launch(std::getenv(kDependentLaunchVariable));
  return allowed && info.code_capability >= kHopper;
}

void check_input_type(const Cache& cache, const Tensor& tensor, const char* name) {
  if (tensor.dtype == Dtype::kFp32) {
    fail(Fault::kUnsupported, name, " has dtype float32, but on CUDA it must be bf16 or fp16");
  }
  const Format own = tensor.dtype == Dtype::kBf16 ? Format::kBf16 : Format::kFp16;
  if (format_info(cache.format).sixteen_bit() && cache.format != own) {
    fail(Fault::kUnsupported, name, " has dtype ", dtype_name(tensor.dtype), ", but on CUDA a ",
         format_info(cache.format).name, " cache takes only its own");
  }
  check_alignment(cache.key_offset, 16, "cache.key_offset");
  check_alignment(cache.key_gain, 16, "cache.key_gain");
  check_alignment(cache.value_gain, 16, "cache.value_gain");
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const thrud_context& context)
      : scope_(context.device_index),
        info_(cuda::device_info(context.device_index)),
        gpu_(choose_gpu(info_, context)),
        queue_{context.stream, context.device_index, gpu_.sm_count, uses_dependent_launch(info_)},
        workspace_(context.workspace) {}

  void check_append(const SlotProblem& problem) const override {
    check_input_type(problem.cache, problem.k, "k");
    check_input_type(problem.cache, problem.v, "v");
  }

  void check_attention(const AttentionProblem& problem) const override {
    check_input_type(problem.cache, problem.q, "q");
    cuda::check_built(instance_for(problem.shape()));
  }

  [[nodiscard]] int64_t workspace_bytes(const AttentionShape& shape) const override {
    return thrud::workspace_bytes(gpu_, shape);
  }

  [[nodiscard]] std::string kernel_name(const AttentionShape& shape) const override {
    const Plan plan = plan_attention(gpu_, shape, true, 0);
    const int rows = plan.tile_count > 0 ? plan.tiles[0].schedule.row_tile : kChunkRows;
    const bool switched_off = info_.code_capability >= kHopper && !queue_.dependent_launch;
    return "cuda sm_" + std::to_string(info_.code_capability) +
           (gpu_.wgmma && rows >= kNarrowestWgmmaTile ? " wgmma, " : " mma.sync, ") +
           format_info(shape.format).name + " " + head_name(shape.head) +
           (instance_for(shape).general() ? ", general " : ", ") + std::to_string(rows) +
           "-row tiles" + (switched_off ? ", no dependent launch" : "");
  }

  void attention(const AttentionProblem& problem, int max_q_len) const override {
    const Plan plan = plan_attention(gpu_, problem.shape(), problem.q_starts == nullptr, max_q_len,
                                     problem.tree_mask != nullptr);
    for (int index = 0; index < plan.tile_count; ++index) {
      cuda::attend_tiles(problem, plan.tiles[index], workspace_, queue_);
    }
    if (plan.chunk_min_rows > 0) cuda::attend_chunks(problem, plan.chunk_min_rows, queue_);
    if (problem.cache.value_gain != nullptr) cuda::apply_value_gain(problem, queue_);
  }

  void append(const SlotProblem& problem) const override { cuda::append(problem, queue_); }
  void read(const SlotProblem& problem) const override { cuda::read(problem, queue_); }
  void merge(const MergeProblem& problem) const override { cuda::merge(problem, queue_); }
  void add_sums(const SumsProblem& problem) const override { cuda::add_sums(problem, queue_); }

  void expand(const ExpandProblem& problem) const override {
    if (problem.k.dtype == Dtype::kFp32) {
      fail(Fault::kUnsupported, "k has dtype float32, but on CUDA it must be bf16 or fp16");
    }
    check_alignment(problem.cache.key_gain, 16, "cache.key_gain");
    check_alignment(problem.cache.value_gain, 16, "cache.value_gain");
    cuda::expand(problem, queue_);
  }

  void plain_read(const void* data, int64_t bytes) const override {
    cuda::plain_read(data, bytes, queue_);
  }

  void linear(const LinearProblem& problem, const LinearSettings& settings) const override {
    if (problem.dtype == Dtype::kFp32) {
      fail(Fault::kUnsupported, "x has dtype float32, but on CUDA it must be bf16 or fp16");
    }
    const LinearLaunch plan =
        problem.weight.format == WeightFormat::kPlain
            ? plan_plain_linear(gpu_, problem, settings)
            : plan_quantised_linear(gpu_, cuda::linear_features(queue_.device), problem, settings);
    cuda::linear(problem, plan, queue_);
  }

  void linear_overlapped(const OverlappedProblem& problem,
                         const LinearSettings& settings) const override {
    if (!can_overlap(gpu_, problem)) return Device::linear_overlapped(problem, settings);
    cuda::linear_overlapped(problem, plan_overlapped(gpu_, problem, settings), workspace_, queue_);
  }

  void quantize(const QuantizeProblem& problem) const override { cuda::quantize(problem, queue_); }

 private:
  cuda::DeviceScope scope_;
  const cuda::DeviceInfo& info_;
  Gpu gpu_;
  cuda::Queue queue_;
  void* workspace_;
};

}  // namespace

std::unique_ptr<Device> open_cuda(const thrud_context& context) {
  return std::make_unique<CudaDevice>(context);
}

}  // namespace thrud::api

// The exported functions. Each checks its arguments, runs, and turns any failure into a status.
#include "thrud/thrud.h"

#include <cmath>
#include <cstdio>

#include "api/arguments.h"
#include "api/device.h"
#include "api/expand_arguments.h"
#include "api/host_checks.h"
#include "api/linear_arguments.h"
#include "cpu/cpu.h"
#include "plan/platform.h"
#include "reference/attention.h"
#include "reference/linear.h"

using namespace thrud;       // NOLINT(google-build-using-namespace): C functions have no namespace.
using namespace thrud::api;  // NOLINT(google-build-using-namespace)

namespace {

static_assert(static_cast<int>(Fault::kInvalid) == THRUD_INVALID_ARGUMENT &&
              static_cast<int>(Fault::kInternal) == THRUD_INTERNAL_ERROR);
static_assert(static_cast<int>(Format::kInt4) == THRUD_FORMAT_INT4 &&
              static_cast<int>(Dtype::kFp32) == THRUD_DTYPE_FP32);

constexpr size_t kMessageBytes = 512;
thread_local char last_error[kMessageBytes];

template <class Body>
thrud_status guarded(const Body& body) noexcept {
  try {
    body();
    return THRUD_OK;
  } catch (const std::exception& failure) {
    (void)std::snprintf(last_error, kMessageBytes, "%s", failure.what());
    const auto* error = dynamic_cast<const Error*>(&failure);
    return error != nullptr ? static_cast<thrud_status>(error->fault()) : THRUD_INTERNAL_ERROR;
  }
}

std::unique_ptr<Device> open_device(const thrud_context& context) {
  if (context.device_type == THRUD_DEVICE_CPU) return open_cpu(context);
  require(context.device_type == THRUD_DEVICE_CUDA, "context.device_type is ", context.device_type,
          ", which is neither the CPU (0) nor CUDA (1)");
  return open_cuda(context);
}

std::unique_ptr<Device> open_device(const thrud_context* context) {
  return open_device(read_struct(context, "context"));
}

bool is_format(thrud_format format) { return format >= 0 && format < kFormatCount; }

bool is_platform(int32_t index) { return index >= 0 && index < thrud_platform_count(); }

void check_workspace(const thrud_context& context, int64_t needed) {
  const int64_t given = context.workspace == nullptr ? 0 : context.workspace_bytes;
  if (given < needed) {
    fail(Fault::kWorkspace, "the workspace has ", given, " bytes but this call needs ", needed);
  }
  check_alignment(context.workspace, 16, "workspace");
}

thrud_calibration_sums checked_sums(const thrud_calibration_sums* sums) {
  const thrud_calibration_sums given = read_struct(sums, "sums");
  checked_head(given.kv_heads, given.head_dim, 0);
  checked_array(given.sums, true, "sums.sums");
  require(given.key_count >= 0 && given.query_count >= 0, "sums has a negative count");
  return given;
}

void check_finite(const thrud_calibration_sums& sums, const char* samples) {
  const int64_t count = int64_t{3} * sums.kv_heads * sums.head_dim;
  require(std::all_of(sums.sums, sums.sums + count, [](double x) { return std::isfinite(x); }),
          "the calibration samples hold NaN or infinity; ", samples, " must be finite");
}

int64_t checked_page_bytes(const thrud_layer& layer) {
  const Format format = checked_format(layer.format);
  const HeadShape head = checked_head(layer.kv_heads, layer.head_dim, layer.v_head_dim);
  if (layer.q_heads != 0) check_group(layer.q_heads, layer.kv_heads);
  return page_bytes(format, layer.page_size, layer.kv_heads, head);
}

}  // namespace

const char* thrud_last_error(void) { return last_error; }

const char* thrud_version(void) { return THRUD_VERSION; }

const char* thrud_cuda_architectures(void) { return THRUD_CUDA_ARCHITECTURES; }

int32_t thrud_platform_count(void) { return static_cast<int32_t>(platform::known().size()); }

const char* thrud_platform_name(int32_t platform) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the names are literals.
  return is_platform(platform) ? platform::known()[platform].name.data() : nullptr;
}

int32_t thrud_platform_capability(int32_t platform) {
  return is_platform(platform) ? platform::known()[platform].capability : 0;
}

const char* thrud_platform_backend(int32_t platform) {
  return is_platform(platform) ? platform::backend_name(platform::known()[platform].backend)
                               : nullptr;
}

thrud_status thrud_check_context(const thrud_context* context) {
  return guarded([&] { open_device(context); });
}

int32_t thrud_format_count(void) { return kFormatCount; }

const char* thrud_format_name(thrud_format format) {
  return is_format(format) ? format_info(static_cast<Format>(format)).name : nullptr;
}

int32_t thrud_format_is_packed(thrud_format format) {
  return is_format(format) && format_info(static_cast<Format>(format)).packed ? 1 : 0;
}

int32_t thrud_format_head_dim(thrud_format format, int32_t index) {
  if (!is_format(format) || index < 0) return 0;
  for (int dim = 0; dim <= kMaxHeadDim; ++dim) {
    if (is_head_dim(dim) && index-- == 0) return dim;
  }
  return 0;
}

thrud_status thrud_check_layer(const thrud_layer* layer) {
  return guarded([&] {
    thrud_layer given = read_struct(layer, "layer");
    if (given.page_size == 0) given.page_size = kBlockTokens;
    checked_page_bytes(given);
  });
}

thrud_status thrud_layer_page_bytes(const thrud_layer* layer, int64_t* bytes) {
  return guarded([&] {
    *checked_array(bytes, true, "bytes") = checked_page_bytes(read_struct(layer, "layer"));
  });
}

thrud_status thrud_page_bytes(thrud_format format, int32_t page_size, int32_t kv_heads,
                              int32_t head_dim, int64_t* bytes) {
  thrud_layer layer = THRUD_INIT(thrud_layer);
  layer.format = format;
  layer.page_size = page_size;
  layer.kv_heads = kv_heads;
  layer.head_dim = head_dim;
  return thrud_layer_page_bytes(&layer, bytes);
}

thrud_status thrud_cache_bind(thrud_cache* cache, void* data, int64_t page_stride) {
  return guarded([&] { bind_cache(cache, data, page_stride); });
}

thrud_status thrud_append(const thrud_context* context, const thrud_cache* cache,
                          const thrud_tensor* k, const thrud_tensor* v, const int64_t* slots) {
  return guarded([&] {
    const SlotProblem problem = checked_slot_problem(checked_cache(cache), k, v, slots);
    const auto device = open_device(context);
    device->check_append(problem);
    if (problem.k.tokens > 0) device->append(problem);
  });
}

thrud_status thrud_read(const thrud_context* context, const thrud_cache* cache,
                        const int64_t* slots, const thrud_tensor* k, const thrud_tensor* v) {
  return guarded([&] {
    const SlotProblem problem = checked_slot_problem(checked_cache(cache), k, v, slots);
    const auto device = open_device(context);
    if (problem.k.tokens > 0) device->read(problem);
  });
}

thrud_status thrud_expand(const thrud_context* context, const thrud_expand_args* args) {
  return guarded([&] {
    const ExpandProblem problem = checked_expand(args);
    const auto device = open_device(context);
    if (problem.k.tokens > 0) device->expand(problem);
  });
}

thrud_status thrud_attention(const thrud_context* context, const thrud_attention_args* args) {
  return guarded([&] {
    const thrud_context where = read_struct(context, "context");
    const thrud_attention_args given = read_struct(args, "args");
    AttentionProblem problem = checked_attention(given);
    add_checked_outputs(given, problem);

    const auto device = open_device(where);
    const SlotProblem appended = checked_new_tokens(given, problem);
    device->check_attention(problem);  // First, since slots may come from arrays that it checks.
    if (given.k != nullptr) device->check_append(appended);
    check_workspace(where, device->workspace_bytes(problem.shape()));

    if (appended.k.tokens > 0) device->append(appended);
    if (problem.q.tokens > 0) device->attention(problem, given.max_q_len);
  });
}

thrud_status thrud_attention_workspace_size(const thrud_context* context,
                                            const thrud_attention_shape* shape, int64_t* bytes) {
  return guarded([&] {
    const AttentionShape checked = checked_attention_shape(shape);
    *checked_array(bytes, true, "bytes") = open_device(context)->workspace_bytes(checked);
  });
}

thrud_status thrud_attention_kernel_name(const thrud_context* context,
                                         const thrud_attention_shape* shape, char* name,
                                         int64_t capacity) {
  return guarded([&] {
    const AttentionShape checked = checked_attention_shape(shape);
    const std::string text = open_device(context)->kernel_name(checked);
    require(capacity > static_cast<int64_t>(text.size()), "capacity is ", capacity,
            " but the name takes ", text.size() + 1, " bytes");
    std::memcpy(checked_array(name, true, "name"), text.c_str(), text.size() + 1);
  });
}

thrud_status thrud_attention_reference(const thrud_attention_args* args, double* out, double* lse) {
  return guarded([&] {
    const thrud_attention_args given = read_struct(args, "args");
    require(given.k == nullptr && given.v == nullptr && given.slots == nullptr,
            "the reference does not append: k, v and slots must be null");
    const AttentionProblem problem = checked_attention(given);
    check_requests(problem);
    reference::attention(problem, checked_array(out, problem.q.tokens > 0, "out"),
                         checked_array(lse, false, "lse"));
  });
}

thrud_status thrud_merge(const thrud_context* context, const thrud_merge_args* args) {
  return guarded([&] {
    const MergeProblem problem = checked_merge(args);
    const auto device = open_device(context);
    if (problem.out.tokens > 0) device->merge(problem);
  });
}

thrud_status thrud_calibration_add(const thrud_context* context, thrud_calibration_sums* sums,
                                   const thrud_tensor* q, const thrud_tensor* k) {
  return guarded([&] {
    const thrud_calibration_sums given = checked_sums(sums);
    SumsProblem problem{{}, checked_tensor(k, "k"), given.sums};
    check_shape(problem.k, "k", problem.k.tokens, given.kv_heads, given.head_dim);
    if (q != nullptr) {
      problem.q = checked_tensor(q, "q");
      check_shape(problem.q, "q", problem.q.tokens, problem.q.heads, given.head_dim);
      check_group(problem.q.heads, given.kv_heads);
    }
    open_device(context)->add_sums(problem);
    sums->key_count += problem.k.tokens;
    sums->query_count += int64_t{problem.q.tokens} * (problem.q.heads / given.kv_heads);
  });
}

thrud_status thrud_calibration_fit(const thrud_calibration_sums* sums, float* offset, float* gain) {
  return guarded([&] {
    const thrud_calibration_sums given = checked_sums(sums);
    require(given.key_count >= 2 && given.query_count >= 1,
            "a calibration needs at least 2 tokens of k and 1 of q, but has ", given.key_count,
            " and ", given.query_count);
    check_finite(given, "q and k");
    cpu::fit_calibration(given.sums, given.kv_heads, given.head_dim, given.key_count,
                         given.query_count, checked_array(offset, true, "offset"),
                         checked_array(gain, true, "gain"));
  });
}

thrud_status thrud_calibration_fit_values(const thrud_calibration_sums* sums, float* gain) {
  return guarded([&] {
    const thrud_calibration_sums given = checked_sums(sums);
    require(given.key_count >= 1, "a calibration needs at least 1 token of v, but has 0");
    check_finite(given, "v");
    cpu::fit_value_gain(given.sums, given.kv_heads, given.head_dim,
                        checked_array(gain, true, "gain"));
  });
}

int32_t thrud_weight_format_count(void) { return kWeightFormatCount; }

const char* thrud_weight_format_name(thrud_weight_format format) {
  return format >= 0 && format < kWeightFormatCount ? kWeightFormatNames[format] : nullptr;
}

thrud_status thrud_linear(const thrud_context* context, const thrud_linear_args* args) {
  return guarded([&] {
    const thrud_linear_args given = read_struct(args, "args");
    LinearProblem problem = checked_linear(given);
    add_checked_out(given.out, given.out_stride, problem);
    const LinearSettings settings = checked_linear_settings(given);
    const auto device = open_device(context);
    if (problem.rows > 0 && problem.weight.n > 0) device->linear(problem, settings);
  });
}

thrud_status thrud_linear_reference(const thrud_linear_args* args, double* out) {
  return guarded([&] {
    const LinearProblem problem = checked_linear(read_struct(args, "args"));
    reference::linear(problem, checked_array(out, problem.rows > 0 && problem.weight.n > 0, "out"));
  });
}

thrud_status thrud_linear_overlapped(const thrud_context* context, const thrud_linear_args* args,
                                     const thrud_chain_args* chain) {
  return guarded([&] {
    const thrud_context where = read_struct(context, "context");
    const thrud_linear_args given = read_struct(args, "args");
    const OverlappedProblem problem = checked_overlapped(given, chain);
    const LinearSettings settings = checked_linear_settings(given);
    check_workspace(where, THRUD_CHAIN_WORKSPACE_BYTES);
    const auto device = open_device(where);
    if (problem.first.rows > 0) device->linear_overlapped(problem, settings);
  });
}

thrud_status thrud_quantize(const thrud_context* context, const thrud_quantize_args* args) {
  return guarded([&] {
    const QuantizeProblem problem = checked_quantize(args);
    const auto device = open_device(context);
    if (problem.n > 0) device->quantize(problem);
  });
}

// NOLINTBEGIN(readability-non-const-parameter): both arrays are written, through `args`.
thrud_status thrud_quantize_weight(const thrud_context* context, const thrud_weight* weight,
                                   thrud_dtype dtype, uint8_t* codes, float* scales) {
  const thrud_quantize_args args{sizeof args, dtype, weight, THRUD_WEIGHT_FP8, 0, codes, scales};
  return thrud_quantize(context, &args);
}
// NOLINTEND(readability-non-const-parameter)

thrud_status thrud_plain_read(const thrud_context* context, const void* data, int64_t bytes) {
  return guarded([&] {
    require(bytes >= 0 && bytes % 16 == 0, "bytes is ", bytes, " but must be a multiple of 16");
    require(data != nullptr || bytes == 0, "data is null");
    check_alignment(data, 16, "data");
    const auto device = open_device(context);
    if (bytes > 0) device->plain_read(data, bytes);
  });
}

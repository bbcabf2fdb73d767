#include "api/arguments.h"

namespace thrud::api {
namespace {

constexpr int64_t kMaxRows = int64_t{1} << 30;
constexpr int64_t kMaxStride = int64_t{1} << 46;

}  // namespace

void check_alignment(const void* pointer, size_t alignment, const char* name) {
  require(reinterpret_cast<uintptr_t>(pointer) % alignment == 0, name, " must be aligned to ",
          alignment, " bytes");
}

const char* dtype_name(Dtype dtype) {
  if (dtype == Dtype::kFp32) return "float32";
  return dtype == Dtype::kBf16 ? "bf16" : "fp16";
}

Tensor checked_tensor(const thrud_tensor* tensor, const char* name) {
  const thrud_tensor given = read_struct(tensor, name);
  require(given.dtype >= THRUD_DTYPE_BF16 && given.dtype <= THRUD_DTYPE_FP32, name, " has dtype ",
          given.dtype, ", which is not bf16, fp16 or float32");
  require(given.tokens >= 0 && given.heads > 0 && given.dim > 0, name, " has shape [", given.tokens,
          ", ", given.heads, ", ", given.dim, "]; only tokens may be 0, and none negative");
  require(given.tokens < kMaxRows / given.heads, name, " has ", given.tokens, " tokens x ",
          given.heads, " heads; the limit is under 2^30 rows");
  require(given.data != nullptr || given.tokens == 0, name, ".data is null");

  const auto dtype = static_cast<Dtype>(given.dtype);
  const int element = bytes_of(dtype);
  check_alignment(given.data, element, name);
  const auto check_stride = [&](int64_t stride, int64_t count, const char* which) {
    const int64_t limit = kMaxStride / std::max<int64_t>(count - 1, 1);
    require(stride >= -limit && stride <= limit, name, ".", which, " ", stride,
            " reaches past 2^46 elements");
  };
  const int64_t head_stride = given.head_stride != 0 ? given.head_stride : given.dim;
  check_stride(head_stride, given.heads, "head_stride");
  const int64_t token_stride =
      given.token_stride != 0 ? given.token_stride : given.heads * head_stride;
  check_stride(token_stride, given.tokens, "token_stride");
  return {static_cast<uint8_t*>(given.data),
          token_stride * element,
          head_stride * element,
          static_cast<int32_t>(given.tokens),
          given.heads,
          given.dim,
          dtype};
}

void check_shape(const Tensor& tensor, const char* name, int tokens, int heads, int dim) {
  require(tensor.tokens == tokens && tensor.heads == heads && tensor.dim == dim, name,
          " has shape [", tensor.tokens, ", ", tensor.heads, ", ", tensor.dim, "] but must be [",
          tokens, ", ", heads, ", ", dim, "] (tokens, heads, head_dim)");
}

MergeProblem checked_merge(const thrud_merge_args* args) {
  const thrud_merge_args given = read_struct(args, "args");
  const Tensor a = checked_tensor(given.out_a, "out_a");
  const MergeProblem problem{a,
                             checked_tensor(given.out_b, "out_b"),
                             checked_tensor(given.out, "out"),
                             checked_array(given.lse_a, a.tokens > 0, "lse_a"),
                             checked_array(given.lse_b, a.tokens > 0, "lse_b"),
                             checked_array(given.lse, false, "lse")};
  check_shape(problem.out_b, "out_b", a.tokens, a.heads, a.dim);
  check_shape(problem.out, "out", a.tokens, a.heads, a.dim);
  return problem;
}

}  // namespace thrud::api

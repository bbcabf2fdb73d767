#include "api/linear_arguments.h"

#include "core/linear_tiles.h"

namespace thrud::api {
namespace {

constexpr int kMaxCount = 1 << 30;
constexpr int kMaxK = 1 << 24;
constexpr int64_t kMaxBytes = int64_t{1} << 48;

static_assert(static_cast<int>(WeightFormat::kNvfp4Swizzled) == THRUD_WEIGHT_NVFP4_SWIZZLED &&
              kChainFlagBytes == THRUD_CHAIN_WORKSPACE_BYTES);

Dtype checked_dtype(thrud_dtype dtype) {
  require(dtype >= THRUD_DTYPE_BF16 && dtype <= THRUD_DTYPE_FP32, "dtype is ", dtype,
          ", which is not bf16, fp16 or float32");
  return static_cast<Dtype>(dtype);
}

// `stride` and `width` count elements of `element` bytes.
template <class Byte, class Void>
RowsOf<Byte> checked_rows(Void* data, int64_t stride, int rows, int width, int element,
                          const char* name) {
  require(data != nullptr || rows == 0, name, " is null");
  check_alignment(data, element, name);
  if (stride == 0 || rows <= 1) stride = width;
  require(stride >= width && stride <= kMaxBytes / element / std::max(rows, 1), name,
          " has a row stride of ", stride, ", which must be at least its width (", width,
          ") and reach under 2^48 bytes");
  return {static_cast<Byte*>(data), stride * element};
}

WeightFormat checked_weight_format(thrud_weight_format format, const char* name) {
  if (format < 0 || format >= kWeightFormatCount) {
    fail(Fault::kUnsupported, name, " ", format, " is not known (ids are 0 to ",
         kWeightFormatCount - 1, ")");
  }
  return static_cast<WeightFormat>(format);
}

Rows checked_block_scales(const thrud_weight& given, WeightFormat format) {
  switch (format) {
    case WeightFormat::kPlain:
    case WeightFormat::kFp8:
    case WeightFormat::kInt8:
      return {};
    case WeightFormat::kNvfp4:
      return checked_rows<const uint8_t>(given.block_scales, given.block_scale_stride, given.n,
                                         given.k / kNvfp4Block, 1, "weight.block_scales");
    case WeightFormat::kNvfp4Swizzled:
      require(given.block_scale_stride == 0,
              "weight.block_scale_stride must be 0, as swizzled scales have no rows");
      check_alignment(given.block_scales, kScaleWordBytes, "weight.block_scales");
      return checked_rows<const uint8_t>(
          given.block_scales, 0, ceil_div(given.n, kSwizzledRows),
          ceil_div(given.k, values_per_scale_word(format)) * kSwizzledTileBytes, 1,
          "weight.block_scales");
    case WeightFormat::kFp8Blocks:
      require(given.scale_per_row == 0, "weight.scale_per_row is not for scales by blocks");
      return checked_rows<const uint8_t>(static_cast<const void*>(given.scales), given.scale_stride,
                                         ceil_div(given.n, kFp8Block), ceil_div(given.k, kFp8Block),
                                         sizeof(float), "weight.scales");
  }
  return {};
}

Weight checked_weight(const thrud_weight* weight, Dtype dtype) {
  const thrud_weight given = read_struct(weight, "weight");
  const WeightFormat format = checked_weight_format(given.format, "weight.format");
  const bool plain = format == WeightFormat::kPlain;
  const bool nvfp4 = is_nvfp4(format);
  const bool by_blocks = format == WeightFormat::kFp8Blocks;
  require(given.n >= 0 && given.n <= kMaxCount, "weight.n is ", given.n, " but must be 0 to 2^30");
  require(given.k > 0 && given.k <= kMaxK, "weight.k is ", given.k, " but must be 8 to 2^24");
  if (const int multiple = nvfp4 ? kNvfp4Block : 8; given.k % multiple != 0) {
    fail(Fault::kUnsupported, "the weight has K = ", given.k, ", which is not a multiple of ",
         multiple);
  }
  require(!plain || given.scales == nullptr, "weight.scales are for a quantised weight");
  require(nvfp4 || given.block_scales == nullptr, "weight.block_scales are for NVFP4");
  require(by_blocks || given.scale_stride == 0, "weight.scale_stride is for scales by blocks");

  Weight checked{};
  checked.values = checked_rows<const uint8_t>(given.data, given.row_stride, given.n,
                                               nvfp4 ? given.k / 2 : given.k,
                                               plain ? bytes_of(dtype) : 1, "weight.data");
  checked.block_scales = checked_block_scales(given, format);
  checked.scales = by_blocks ? nullptr : checked_array(given.scales, false, "weight.scales");
  checked.scale_stride = given.scale_per_row != 0 ? 1 : 0;
  checked.n = given.n;
  checked.k = given.k;
  checked.format = format;
  checked.constant = given.constant != 0;
  return checked;
}

// Blocks write their outputs while others still read, so no row of out may meet one of `input`.
// Rows of one stride may interleave, as two slices of a wider tensor do.
void check_apart(const LinearProblem& problem, Rows input, int input_rows, int64_t input_bytes,
                 const char* name) {
  if (problem.rows == 0 || problem.weight.n == 0 || input.data == nullptr) return;
  const int64_t out_bytes = int64_t{problem.columns()} * bytes_of(problem.dtype);
  const int64_t stride = problem.out.stride;
  const auto gap = static_cast<int64_t>(reinterpret_cast<uintptr_t>(input.data) -
                                        reinterpret_cast<uintptr_t>(problem.out.data));
  if (gap >= (problem.rows - 1) * stride + out_bytes) return;
  if (-gap >= (input_rows - 1) * input.stride + input_bytes) return;
  const int64_t column = (gap % stride + stride) % stride;
  require(input.stride == stride && column >= out_bytes && column + input_bytes <= stride,
          "out must not overlap ", name);
}

}  // namespace

LinearProblem checked_linear(const thrud_linear_args& args) {
  LinearProblem problem{};
  problem.dtype = checked_dtype(args.dtype);
  const int element = bytes_of(problem.dtype);
  require(args.rows >= 0 && args.rows <= kMaxCount, "rows is ", args.rows,
          " but must be 0 to 2^30");
  problem.rows = static_cast<int32_t>(args.rows);
  problem.weight = checked_weight(args.weight, problem.dtype);
  require(args.activation == THRUD_ACTIVATION_NONE || args.activation == THRUD_ACTIVATION_SILU_GATE,
          "activation is ", args.activation, ", which is neither none (0) nor a SiLU gate (1)");
  problem.gated = args.activation == THRUD_ACTIVATION_SILU_GATE;
  require(!problem.gated || problem.weight.n % 2 == 0,
          "a gate needs two equal halves, but the weight has ", problem.weight.n, " rows");
  problem.x = checked_rows<const uint8_t>(args.x, args.x_stride, problem.rows, problem.weight.k,
                                          element, "x");
  check_alignment(args.bias, element, "bias");
  problem.bias = static_cast<const uint8_t*>(args.bias);
  if (args.residual != nullptr) {
    problem.residual = checked_rows<const uint8_t>(
        args.residual, args.residual_stride, problem.rows, problem.columns(), element, "residual");
  }
  return problem;
}

void add_checked_out(void* out, int64_t out_stride, LinearProblem& problem) {
  const Weight& weight = problem.weight;
  const int64_t element = bytes_of(problem.dtype);
  problem.out = checked_rows<uint8_t>(out, out_stride, weight.n > 0 ? problem.rows : 0,
                                      problem.columns(), static_cast<int>(element), "out");
  check_apart(problem, problem.x, problem.rows, weight.k * element, "x");
  check_apart(problem, weight.values, weight.n,
              int64_t{weight.k} * weight_bits(weight.format, problem.dtype) / 8, "the weight");
  if (problem.residual.data != problem.out.data || problem.residual.stride != problem.out.stride) {
    check_apart(problem, problem.residual, problem.rows, problem.columns() * element,
                "residual, unless it is the same tensor");
  }
}

LinearSettings checked_linear_settings(const thrud_linear_args& args) {
  require(std::min({args.blocks, args.tile_rows, args.tile_depth, args.stages}) >= 0,
          "blocks, tile_rows, tile_depth and stages must not be negative");
  return {args.blocks, args.tile_rows, args.tile_depth, args.stages, args.row_invariant != 0};
}

OverlappedProblem checked_overlapped(const thrud_linear_args& args, const thrud_chain_args* chain) {
  const thrud_chain_args given = read_struct(chain, "chain");
  LinearProblem first = checked_linear(args);
  add_checked_out(args.out, args.out_stride, first);
  if (first.gated) fail(Fault::kUnsupported, "overlapped projections take no activation");

  LinearProblem second{};
  second.dtype = first.dtype;
  second.rows = first.rows;
  second.weight = checked_weight(given.weight, first.dtype);
  require(second.weight.n > 0, "the second weight has no rows");
  require(given.split >= 0 && given.split <= first.weight.n - second.weight.k, "split is ",
          given.split, ", but the second weight reads ", second.weight.k,
          " columns from there and the first has ", first.weight.n);
  const int64_t element = bytes_of(first.dtype);
  second.x = Rows{first.out.data, first.out.stride}.from(0, given.split * element);
  add_checked_out(given.out, given.out_stride, second);
  check_apart(second, first.x, first.rows, first.weight.k * element, "x");
  check_apart(second, {first.out.data, first.out.stride}, first.rows, first.weight.n * element,
              "the first product");
  return {first, second, given.split};
}

QuantizeProblem checked_quantize(const thrud_quantize_args* args) {
  const thrud_quantize_args given = read_struct(args, "args");
  const Dtype dtype = checked_dtype(given.dtype);
  const Weight source = checked_weight(given.weight, dtype);
  require(source.format == WeightFormat::kPlain, "the weight is already quantised");
  const WeightFormat format = checked_weight_format(given.format, "format");
  if (format != WeightFormat::kFp8 && format != WeightFormat::kInt8) {
    fail(Fault::kUnsupported, "Thrud quantises to fp8 and int8, not to ",
         kWeightFormatNames[given.format]);
  }
  return {source.values,
          {checked_array(given.codes, source.n > 0, "codes"), source.k},
          checked_array(given.scales, source.n > 0, "scales"),
          source.n,
          source.k,
          dtype,
          format};
}

}  // namespace thrud::api

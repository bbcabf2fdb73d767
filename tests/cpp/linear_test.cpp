#include <cmath>

#include "core/tensor.h"
#include "support/fixture.h"
#include "support/gpu.h"
#include "support/random.h"

namespace thrud_test {
namespace {

using Bytes = std::vector<uint8_t>;

THRUD_TEST_SUITE(Linear, targets_for(THRUD_FORMAT_BF16));

bool is_nvfp4(thrud_weight_format format) {
  return format == THRUD_WEIGHT_NVFP4 || format == THRUD_WEIGHT_NVFP4_SWIZZLED;
}

struct Shape {
  int rows;
  int n;
  int k;
  thrud_weight_format format = THRUD_WEIGHT_PLAIN;
  thrud_dtype dtype = THRUD_DTYPE_BF16;
  bool gated = false;

  [[nodiscard]] int columns() const { return gated ? n / 2 : n; }

  [[nodiscard]] int block_scale_count() const {
    if (format != THRUD_WEIGHT_NVFP4_SWIZZLED) return n * k / 16;
    return thrud::ceil_div(n, 128) * thrud::ceil_div(k, 64) * 512;
  }

  [[nodiscard]] int scale_count() const {
    return format == THRUD_WEIGHT_FP8_BLOCKS ? thrud::ceil_div(n, 128) * thrud::ceil_div(k, 128)
                                             : n;
  }
};

// By default, the codes that are not NaN and are below 2 in magnitude as e4m3.
Bytes codes(int count, uint64_t seed, uint8_t mask = 0xBF) {
  Bytes all(count);
  for (int i = 0; i < count; ++i) all[i] = hash(seed, i) & mask;
  return all;
}

Bytes weight_codes(const Shape& shape) {
  if (shape.format != THRUD_WEIGHT_INT8 && !is_nvfp4(shape.format))
    return codes(shape.n * shape.k, 5);
  return codes(shape.n * shape.k / (is_nvfp4(shape.format) ? 2 : 1), 5, 0xFF);
}

// They differ, and bring every format's values to about 1.
std::vector<float> scales_for(const Shape& shape) {
  const float unit = shape.format == THRUD_WEIGHT_INT8 ? 1.0F / 128
                     : is_nvfp4(shape.format)          ? 0.25F
                                                       : 1;
  std::vector<float> all(shape.scale_count());
  for (size_t i = 0; i < all.size(); ++i)
    all[i] = unit * static_cast<float>(hash(7, i) % 61 + 20) / 81;
  return all;
}

// A call whose arrays have exactly their size, so that the sanitizers see any access past one.
struct Product {
  Product(const Device& device, const Shape& shape)
      : context(device.context()),
        x(device, {shape.dtype, shape.rows, 1, shape.k}, noise_values(1)),
        plain(device, {shape.dtype, shape.n, 1, shape.k}, noise_values(2)),
        bias(device, {shape.dtype, 1, 1, shape.n}, noise_values(3)),
        residual(device, {shape.dtype, shape.rows, 1, shape.columns()}, noise_values(4)),
        out(device, {shape.dtype, shape.rows, 1, shape.columns()}),
        values(device, weight_codes(shape)),
        block_scales(device, codes(shape.block_scale_count(), 6)),
        scales(device, scales_for(shape)) {
    weight.format = shape.format;
    weight.n = shape.n;
    weight.k = shape.k;
    weight.scale_per_row = shape.format == THRUD_WEIGHT_FP8_BLOCKS ? 0 : 1;
    args.activation = shape.gated ? THRUD_ACTIVATION_SILU_GATE : THRUD_ACTIVATION_NONE;
    args.dtype = shape.dtype;
    args.rows = shape.rows;
    args.out = out.get()->data;
    point(args, weight, Side::kDevice);
  }

  void point(thrud_linear_args& call, thrud_weight& matrix, Side side) {
    const auto data = [&](Tensor& tensor) {
      return side == Side::kHost ? tensor.on_host().data : tensor.get()->data;
    };
    const bool quantised = matrix.format != THRUD_WEIGHT_PLAIN;
    matrix.data = quantised ? values.data(side) : data(plain);
    if (quantised) matrix.scales = scales.data(side);
    if (is_nvfp4(matrix.format)) matrix.block_scales = block_scales.data(side);
    call.weight = &matrix;
    call.x = data(x);
    call.bias = data(bias);
    call.residual = data(residual);
  }

  std::vector<double> reference(bool before_gate = false) {
    thrud_linear_args call = args;
    thrud_weight matrix = weight;
    point(call, matrix, Side::kHost);
    if (before_gate) {
      call.activation = THRUD_ACTIVATION_NONE;
      call.residual = nullptr;
    }
    std::vector<double> exact(args.rows * weight.n / (call.activation != 0 ? 2 : 1));
    check(thrud_linear_reference(&call, exact.data()));
    return exact;
  }

  thrud_status launch() const { return thrud_linear(&context, &args); }

  thrud_context context;
  Tensor x, plain, bias, residual, out;
  Array<uint8_t> values, block_scales;
  Array<float> scales;
  thrud_weight weight = THRUD_INIT(thrud_weight);
  thrud_linear_args args = THRUD_INIT(thrud_linear_args);
};

// Each output is within bf16's rounding, and float32's error in a sum of k terms. A gate multiplies
// that error by `gains`.
testing::AssertionResult is_near(const std::vector<double>& found, const std::vector<double>& exact,
                                 int k, const std::vector<double>& gains = {}) {
  for (size_t i = 0; i < exact.size(); ++i) {
    const double summing = 2e-6 * k * (gains.empty() ? 1 : gains[i]);
    if (std::abs(found.at(i) - exact[i]) <= std::abs(exact[i]) / 256 + summing) continue;
    return testing::AssertionFailure()
           << "output " << i << " is " << found[i] << ", not " << exact[i];
  }
  return testing::AssertionSuccess();
}

// SiLU is no larger than its argument, and its slope is at most 1.1.
std::vector<double> gate_gains(Product& product) {
  if (product.args.activation == THRUD_ACTIVATION_NONE) return {};
  const std::vector<double> y = product.reference(true);
  const size_t half = product.weight.n / 2;
  std::vector<double> gains(y.size() / 2);
  for (size_t i = 0; i < gains.size(); ++i) {
    const size_t at = i / half * half + i;
    gains[i] = 1 + std::abs(y[at]) + 1.1 * std::abs(y[at + half]);
  }
  return gains;
}

testing::AssertionResult runs_right(Product& product) {
  check(product.launch());
  return is_near(product.out.values(), product.reference(), product.weight.k, gate_gains(product));
}

TEST_P(Linear, SanitizeEveryKernel) {
  for (thrud_weight_format format = 0; format < thrud_weight_format_count(); ++format) {
    for (const int rows : {3, 16, 70}) {
      Product product(device().with_workers(2), {rows, 75, 592, format});
      product.args.tile_rows = 20;
      product.args.tile_depth = 128;
      product.weight.constant = rows % 2;
      EXPECT_TRUE(runs_right(product)) << "format " << format << ", " << rows << " rows";
    }
  }
}

// K suits TMA here. Each count of x's rows has a kernel of its own, and from 33 on Hopper's is
// wgmma.
TEST_P(Linear, SanitizeEveryQuantisedKernel) {
  if (!device().is_gpu()) GTEST_SKIP();
  for (thrud_weight_format format = 1; format < thrud_weight_format_count(); ++format) {
    for (const thrud_dtype dtype : {THRUD_DTYPE_BF16, THRUD_DTYPE_FP16}) {
      for (const int rows : {3, 13, 29, 40, 70}) {
        Product product(device().with_workers(2), {rows, 300, 768, format, dtype, rows % 2 == 1});
        product.args.tile_rows = 64;
        product.args.tile_depth = 256;
        product.args.stages = 2;
        EXPECT_TRUE(runs_right(product)) << "format " << format << ", " << rows << " rows";
      }
    }
  }
}

// linear_plan_test.cpp checks that these shapes take clusters, or two boxes of TMA for a pass.
TEST_P(Linear, SanitizeClustersAndTallPasses) {
  if (!device().is_gpu()) GTEST_SKIP();
  for (thrud_weight_format format = 1; format < thrud_weight_format_count(); ++format) {
    const bool gated = format % 2 == 0;
    for (const Shape& shape :
         {Shape{3, 42, 32768, format, THRUD_DTYPE_BF16, gated},
          Shape{60, 42, 8192, format, THRUD_DTYPE_FP16, !gated}, Shape{40, 600, 768, format}}) {
      Product product(device(), shape);
      product.args.blocks = shape.n == 600 ? 2 : 0;
      EXPECT_TRUE(runs_right(product)) << "format " << format << ", " << shape.rows << " rows";
    }
  }
}

TEST_P(Linear, AnInvariantRowKeepsItsBits) {
  for (thrud_weight_format format = 0; format < thrud_weight_format_count(); ++format) {
    std::vector<double> alone;
    for (const int rows : {1, 16, 30, 70}) {
      Product product(device(), {rows, 200, 1280, format, THRUD_DTYPE_FP16, format % 2 == 1});
      product.args.row_invariant = 1;
      product.args.blocks = rows % 7;
      product.args.tile_depth = rows * 32;
      check(product.launch());
      std::vector<double> first_row = product.out.values();
      first_row.resize(first_row.size() / rows);
      if (rows == 1) alone = first_row;
      EXPECT_EQ(first_row, alone) << "format " << format << ", " << rows << " rows";
    }
  }
}

TEST_P(Linear, RandomShapesAndSettings) {
  for (int seed = 0; seed < draws(120); ++seed) {
    Random random(seed);
    const thrud_weight_format format = random.between(0, thrud_weight_format_count() - 1);
    const int k = random.one_in(2) ? 64 * random.size_up_to(20)
                                   : random.size_up_to(100) * (is_nvfp4(format) ? 16 : 8);
    const bool gated = random.one_in(3);
    Product product(device(),
                    {random.size_up_to(80), random.size_up_to(400) * (gated ? 2 : 1), k, format,
                     random.pick<thrud_dtype>({THRUD_DTYPE_BF16, THRUD_DTYPE_FP16}), gated});
    thrud_linear_args& args = product.args;
    for (int32_t* setting : {&args.blocks, &args.tile_rows, &args.tile_depth, &args.stages}) {
      *setting = random.one_in(2) ? 0 : random.size_up_to(1000);
    }
    args.row_invariant = random.one_in(3) ? 1 : 0;
    if (device().is_gpu() && random.one_in(4)) product.context.platform = "rtx30";
    product.weight.constant = random.between(0, 1);
    ASSERT_TRUE(runs_right(product)) << "seed " << seed;
  }
}

TEST_P(Linear, SanitizeOverlapped) {
  constexpr int kRows = 5, kSplit = 90, kSecondN = 50, kSecondK = 40;
  Product first(device(), {kRows, 134, 264});
  Product second(device(), {kRows, kSecondN, kSecondK});
  Memory workspace(device(), THRUD_CHAIN_WORKSPACE_BYTES);
  first.context.workspace = workspace.data();
  first.context.workspace_bytes = workspace.size();
  thrud_chain_args chain = THRUD_INIT(thrud_chain_args);
  chain.split = kSplit;
  chain.weight = &second.weight;
  chain.out = second.args.out;
  check(thrud_linear_overlapped(&first.context, &first.args, &chain));
  const std::vector<double> y = first.out.values();
  EXPECT_TRUE(is_near(y, first.reference(), first.weight.k));

  const std::vector<double> weights = second.plain.values();
  std::vector<double> exact(size_t{kRows} * kSecondN);
  for (int i = 0; i < kRows * kSecondN; ++i) {
    for (int k = 0; k < kSecondK; ++k) {
      exact[i] +=
          y[i / kSecondN * first.weight.n + kSplit + k] * weights[i % kSecondN * kSecondK + k];
    }
  }
  EXPECT_TRUE(is_near(second.out.values(), exact, 30 * kSecondK));
}

TEST_P(Linear, SanitizeQuantizing) {
  Product product(device(), {2, 11, 72, THRUD_WEIGHT_FP8});
  thrud_weight source = THRUD_INIT(thrud_weight);
  source.n = product.weight.n;
  source.k = product.weight.k;
  source.data = product.plain.get()->data;
  check(thrud_quantize_weight(&product.context, &source, THRUD_DTYPE_BF16, product.values.data(),
                              product.scales.data()));
  const std::vector<double> exact = product.plain.values();
  const Bytes& stored = product.values.pull();
  const std::vector<float>& scales = product.scales.pull();
  for (size_t i = 0; i < exact.size(); ++i) {
    const double scale = scales[i / source.k];
    ASSERT_NEAR(thrud::decode_e4m3(stored[i]) * scale, exact[i],
                std::abs(exact[i]) / 16 + scale / 1024);
  }
}

TEST_P(Linear, SanitizeQuantizingToInt8) {
  Product product(device(), {2, 11, 72});
  thrud_quantize_args args = THRUD_INIT(thrud_quantize_args);
  args.weight = &product.weight;
  args.format = THRUD_WEIGHT_INT8;
  args.codes = product.values.data();
  args.scales = product.scales.data();
  check(thrud_quantize(&product.context, &args));
  const std::vector<double> exact = product.plain.values();
  const Bytes& stored = product.values.pull();
  const std::vector<float>& scales = product.scales.pull();
  for (size_t row = 0, i = 0; row < scales.size(); ++row) {
    int largest = 0;
    for (int k = 0; k < product.weight.k; ++k, ++i) {
      const int code = int{static_cast<int8_t>(stored[i])};
      largest = std::max(largest, std::abs(code));
      ASSERT_NEAR(code, exact[i] / scales[row], 0.5001);
    }
    EXPECT_EQ(largest, 127);
  }

  args.format = THRUD_WEIGHT_NVFP4;
  EXPECT_EQ(thrud_quantize(&product.context, &args), THRUD_UNSUPPORTED);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "not to nvfp4", thrud_last_error());
}

TEST_P(Linear, WaitsForWhatThePreviousKernelWrites) {
  if (!device().is_gpu()) GTEST_SKIP();
  for (const auto& [constant, format] :
       {std::pair{false, THRUD_WEIGHT_PLAIN}, std::pair{true, THRUD_WEIGHT_PLAIN},
        std::pair{true, THRUD_WEIGHT_FP8}}) {
    Product product(device(), {4, 300, 512, format});
    product.weight.constant = constant ? 1 : 0;
    Memory& late = (constant ? product.x : product.plain).memory();
    Array<uint8_t> source(device(), late.bytes());
    check(product.launch());  // Loading the kernel would otherwise delay it.
    late.fill(0xFF);
    gpu::copy_late(late.data(), source.data(), late.size());
    EXPECT_TRUE(runs_right(product)) << "constant: " << constant << ", format " << format;
  }
}

TEST_P(Linear, BadArgumentsAreNamed) {
  const auto refusal = [](const std::function<void(Product&)>& spoil) {
    Product product(device(), {2, 8, 16});
    spoil(product);
    return std::string(product.launch() == THRUD_OK ? "accepted" : thrud_last_error());
  };
  const std::pair<const char*, std::function<void(Product&)>> faults[] = {
      {"multiple of 8", [](Product& p) { p.weight.k = 12; }},
      {"weight.format 6", [](Product& p) { p.weight.format = 6; }},
      {"weight.scales is null",
       [](Product& p) {
         p.weight.format = THRUD_WEIGHT_FP8_BLOCKS;
         p.weight.scale_per_row = 0;
       }},
      {"scale_per_row", [](Product& p) { p.weight.format = THRUD_WEIGHT_FP8_BLOCKS; }},
      {"scale_stride", [](Product& p) { p.weight.scale_stride = 4; }},
      {"swizzled",
       [](Product& p) {
         p.weight.format = THRUD_WEIGHT_NVFP4_SWIZZLED;
         p.weight.block_scale_stride = 4;
       }},
      {"activation is 2", [](Product& p) { p.args.activation = 2; }},
      {"two equal halves",
       [](Product& p) {
         p.args.activation = THRUD_ACTIVATION_SILU_GATE;
         p.weight.n = 7;
       }},
      {"weight.data is null", [](Product& p) { p.weight.data = nullptr; }},
      {"weight.scales", [](Product& p) { p.weight.scales = p.scales.data(); }},
      {"rows is -1", [](Product& p) { p.args.rows = -1; }},
      {"x has a row stride of 8", [](Product& p) { p.args.x_stride = 8; }},
      {"out is null", [](Product& p) { p.args.out = nullptr; }},
      {"overlap x", [](Product& p) { p.args.out = p.x.get()->data; }},
      {"overlap the weight", [](Product& p) { p.args.out = p.plain.get()->data; }},
      {"negative", [](Product& p) { p.args.stages = -1; }}};
  for (const auto& [words, spoil] : faults) {
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, refusal(spoil));
  }
}

}  // namespace
}  // namespace thrud_test

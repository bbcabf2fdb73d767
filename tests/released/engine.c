/* A small engine, written for Thrud 0.1.0. It exits with 0 if every result is right. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "thrud.h"

enum { kDim = 64, kPageSize = 16, kTokens = 2 * kPageSize, kOutputs = 16, kSplit = 8 };

#define EXPECT(condition) expect(condition, #condition, __LINE__)
#define CALL(call) EXPECT((call) == THRUD_OK)

static void expect(int holds, const char* text, int line) {
  if (holds) return;
  fprintf(stderr, "engine.c:%d: %s; last error: %s\n", line, text, thrud_last_error());
  exit(1);
}

static _Alignas(64) float keys[kTokens][kDim], values[kTokens][kDim], query[kDim];
static _Alignas(64) float offset[kDim], gain[kDim];
static _Alignas(64) uint8_t workspace[1 << 20];
static thrud_context context = THRUD_INIT(thrud_context);

static thrud_tensor rows(void* data, int64_t tokens) {
  thrud_tensor tensor = THRUD_INIT(thrud_tensor);
  tensor.dtype = THRUD_DTYPE_FP32;
  tensor.data = data;
  tensor.tokens = tokens;
  tensor.heads = 1;
  tensor.dim = kDim;
  return tensor;
}

static double dot(const float* a, const float* b, int count) {
  double sum = 0;
  for (int i = 0; i < count; ++i) sum += (double)a[i] * b[i];
  return sum;
}

static void start(void) {
  for (int channel = 0; channel < kDim; ++channel) {
    query[channel] = cosf(0.9f * channel);
    for (int token = 0; token < kTokens; ++token) {
      keys[token][channel] = sinf(0.37f * (token + 1) * (channel + 2));
      values[token][channel] = cosf(0.11f * (token + 3) * (channel + 1));
    }
  }
  context.threads = 1;
  context.workspace = workspace;
  context.workspace_bytes = sizeof workspace;
  CALL(thrud_check_context(&context));
  EXPECT(strlen(thrud_version()) >= strlen("0.1.0") && thrud_cuda_architectures() != NULL);
  EXPECT(thrud_format_count() > THRUD_FORMAT_INT4);
  int thor = 0;
  for (int i = 0; i < thrud_platform_count(); ++i) {
    thor |= !strcmp(thrud_platform_name(i), "thor") && thrud_platform_capability(i) == 110;
  }
  EXPECT(thor);
  EXPECT(thrud_append(&context, NULL, NULL, NULL, NULL) == THRUD_INVALID_ARGUMENT);
  EXPECT(strlen(thrud_last_error()) > 0);
  CALL(thrud_plain_read(&context, keys, sizeof keys));
}

static void calibrate(void) {
  double storage[3 * kDim] = {0};
  thrud_calibration_sums sums = THRUD_INIT(thrud_calibration_sums);
  sums.kv_heads = 1;
  sums.head_dim = kDim;
  sums.sums = storage;
  const thrud_tensor k = rows(keys, kTokens);
  CALL(thrud_calibration_add(&context, &sums, &k, &k));
  CALL(thrud_calibration_fit(&sums, offset, gain));
  EXPECT(sums.key_count == kTokens && fabs(offset[0] - storage[0] / kTokens) < 1e-6);
}

static void check_shape_queries(thrud_format format) {
  thrud_attention_shape shape = THRUD_INIT(thrud_attention_shape);
  shape.format = format;
  shape.q_heads = shape.kv_heads = shape.max_requests = 1;
  shape.max_tokens = 1;
  shape.head_dim = kDim;
  int64_t bytes = -1;
  char name[200] = "";
  CALL(thrud_attention_workspace_size(&context, &shape, &bytes));
  CALL(thrud_attention_kernel_name(&context, &shape, name, sizeof name));
  EXPECT(bytes >= 0 && bytes <= context.workspace_bytes && strlen(name) > 0);
}

/* Attends over each of two pages by itself and merges them, which must equal one softmax. */
static void check_attention(const thrud_cache* cache, float k[][kDim], float v[][kDim]) {
  _Alignas(64) float out[3][kDim];
  float lse[3];
  const thrud_tensor q = rows(query, 1);
  const thrud_tensor outs[] = {rows(out[0], 1), rows(out[1], 1), rows(out[2], 1)};
  const int32_t length = kPageSize;
  for (int32_t page = 0; page < 2; ++page) {
    thrud_attention_args args = THRUD_INIT(thrud_attention_args);
    args.requests = args.max_pages = 1;
    args.cache = cache;
    args.q = &q;
    args.out = &outs[page];
    args.lse = &lse[page];
    args.page_table = &page;
    args.seq_lens = &length;
    double exact[kDim], exact_lse;
    CALL(thrud_attention(&context, &args));
    CALL(thrud_attention_reference(&args, exact, &exact_lse));
    EXPECT(fabs(out[page][0] - exact[0]) < 0.01 && fabs(lse[page] - exact_lse) < 0.02);
  }
  thrud_merge_args merge = THRUD_INIT(thrud_merge_args);
  merge.out_a = &outs[0];
  merge.lse_a = &lse[0];
  merge.out_b = &outs[1];
  merge.lse_b = &lse[1];
  merge.out = &outs[2];
  merge.lse = &lse[2];
  CALL(thrud_merge(&context, &merge));

  double denominator = 0, sums[kDim] = {0};
  for (int token = 0; token < kTokens; ++token) {
    const double weight = exp(dot(query, k[token], kDim) / sqrt(kDim));
    denominator += weight;
    for (int i = 0; i < kDim; ++i) sums[i] += weight * v[token][i];
  }
  EXPECT(fabs(lse[2] - log(denominator)) < 0.02);
  for (int i = 0; i < kDim; ++i) EXPECT(fabs(out[2][i] - sums[i] / denominator) < 0.01);
}

static void check_format(thrud_format format, const char* name, int64_t token_bytes) {
  static _Alignas(64) uint8_t pages[kTokens * 4 * kDim];
  static _Alignas(64) float stored_k[kTokens][kDim], stored_v[kTokens][kDim];
  int64_t page_bytes, slots[kTokens];
  CALL(thrud_page_bytes(format, kPageSize, 1, kDim, &page_bytes));
  EXPECT(page_bytes == kPageSize * token_bytes && !strcmp(thrud_format_name(format), name));
  check_shape_queries(format);

  thrud_cache cache = THRUD_INIT(thrud_cache);
  cache.format = format;
  cache.num_pages = 2;
  cache.page_size = kPageSize;
  cache.kv_heads = 1;
  cache.head_dim = kDim;
  if (thrud_format_is_packed(format)) {
    cache.key_offset = offset;
    cache.key_gain = gain;
  }
  CALL(thrud_cache_bind(&cache, pages, 0));
  for (int token = 0; token < kTokens; ++token) slots[token] = token;
  const thrud_tensor k = rows(keys, kTokens), v = rows(values, kTokens);
  const thrud_tensor read_k = rows(stored_k, kTokens), read_v = rows(stored_v, kTokens);
  CALL(thrud_append(&context, &cache, &k, &v, slots));
  CALL(thrud_read(&context, &cache, slots, &read_k, &read_v));
  for (int t = 0; t < kTokens; ++t) {
    EXPECT(fabs(dot(stored_k[t], keys[t], kDim) / dot(keys[t], keys[t], kDim) - 1) < 0.1);
    EXPECT(fabs(dot(stored_v[t], values[t], kDim) / dot(values[t], values[t], kDim) - 1) < 0.1);
  }
  check_attention(&cache, stored_k, stored_v);
}

/* The keys serve as the first weight, and the values as the second. */
static void check_linear(void) {
  _Alignas(64) float y[kOutputs], z[kOutputs], scales[kOutputs];
  _Alignas(64) uint8_t codes[kOutputs * kDim];
  double exact[kOutputs];
  thrud_weight first = THRUD_INIT(thrud_weight);
  first.n = kOutputs;
  first.k = kDim;
  first.data = keys;
  thrud_weight second = first;
  second.k = kOutputs - kSplit;
  second.data = values;
  second.row_stride = kDim;
  thrud_linear_args args = THRUD_INIT(thrud_linear_args);
  args.dtype = THRUD_DTYPE_FP32;
  args.rows = 1;
  args.weight = &first;
  args.x = query;
  args.out = y;
  thrud_chain_args chain = THRUD_INIT(thrud_chain_args);
  chain.split = kSplit;
  chain.weight = &second;
  chain.out = z;
  CALL(thrud_linear_reference(&args, exact));
  CALL(thrud_linear_overlapped(&context, &args, &chain));
  for (int i = 0; i < kOutputs; ++i) {
    EXPECT(fabs(exact[i] - dot(query, keys[i], kDim)) < 1e-6 && fabs(y[i] - exact[i]) < 1e-4);
    EXPECT(fabs(z[i] - dot(y + kSplit, values[i], second.k)) < 1e-4);
  }

  CALL(thrud_quantize_weight(&context, &first, THRUD_DTYPE_FP32, codes, scales));
  first.format = THRUD_WEIGHT_FP8;
  first.data = codes;
  first.scales = scales;
  first.scale_per_row = 1;
  CALL(thrud_linear(&context, &args));
  for (int i = 0; i < kOutputs; ++i) EXPECT(fabs(y[i] - exact[i]) < 0.4);
}

int main(void) {
  start();
  calibrate();
  check_format(THRUD_FORMAT_BF16, "bf16", 256);
  check_format(THRUD_FORMAT_FP16, "fp16", 256);
  check_format(THRUD_FORMAT_FP8, "fp8", 128);
  check_format(THRUD_FORMAT_FP6, "fp6", 100);
  check_format(THRUD_FORMAT_K6V4, "k6v4", 84);
  check_format(THRUD_FORMAT_INT4, "int4", 68);
  check_linear();
  return 0;
}

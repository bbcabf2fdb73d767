/* One attention layer on an fp6 cache: calibrate, prefill a prompt, then decode token by token.
 *
 *   decode         on the CPU
 *   decode cuda    on the GPU, with the decode step in a CUDA graph
 *
 * Random numbers stand in for a model's q, k and v. Each step is checked against the reference. */
#include <math.h>
#include <string.h>

#include "device.h"

enum { Q_HEADS = 8, KV_HEADS = 2, HEAD_DIM = 128, PAGE_SIZE = 16, PAGES = 16 };
enum { PROMPT_TOKENS = 100, NEW_TOKENS = 40, EXIT_NO_GPU = 77 };

typedef struct {
  thrud_context context;
  thrud_cache cache;
  thrud_tensor q, k, v, out;
  int32_t* page_table;
  int32_t* length;
  int64_t* slots;
  double* sums;
} layer;

static thrud_tensor make_tensor(const thrud_context* context, thrud_dtype dtype, int heads) {
  thrud_tensor tensor = THRUD_INIT(thrud_tensor);
  tensor.dtype = dtype;
  tensor.tokens = PROMPT_TOKENS;
  tensor.heads = heads;
  tensor.dim = HEAD_DIM;
  const size_t element_bytes = dtype == THRUD_DTYPE_FP32 ? 4 : 2;
  tensor.data = allocate(context, element_bytes * PROMPT_TOKENS * heads * HEAD_DIM);
  return tensor;
}

/* Fills a bf16 tensor. Channel 0 is `outlier` times larger, as some are in real keys. */
static void invent(const thrud_tensor* tensor, float outlier) {
  static uint32_t state = 1;
  for (int64_t i = 0; i < tensor->tokens * tensor->heads * HEAD_DIM; ++i) {
    state = state * 1664525 + 1013904223;
    const union {
      float number;
      uint32_t bits;
    } x = {((float)(state >> 8) / (1 << 22) - 2) * (i % HEAD_DIM == 0 ? outlier : 1)};
    ((uint16_t*)tensor->data)[i] = (uint16_t)(x.bits >> 16);
  }
}

static void invent_tokens(layer* self, int tokens) {
  self->q.tokens = self->k.tokens = self->v.tokens = self->out.tokens = tokens;
  invent(&self->q, 1.0F / 50);
  invent(&self->k, 50);
  invent(&self->v, 1);
}

static void make_cache(layer* self) {
  self->cache = (thrud_cache)THRUD_INIT(thrud_cache);
  self->cache.format = THRUD_FORMAT_FP6;
  self->cache.num_pages = PAGES;
  self->cache.page_size = PAGE_SIZE;
  self->cache.kv_heads = KV_HEADS;
  self->cache.head_dim = HEAD_DIM;
  int64_t page_bytes = 0;
  check(thrud_page_bytes(THRUD_FORMAT_FP6, PAGE_SIZE, KV_HEADS, HEAD_DIM, &page_bytes));
  check(thrud_cache_bind(&self->cache, allocate(&self->context, PAGES * page_bytes), 0));
}

/* One workspace, sized for the largest call, serves them all. */
static void make_workspace(thrud_context* context) {
  thrud_attention_shape largest = THRUD_INIT(thrud_attention_shape);
  largest.format = THRUD_FORMAT_FP6;
  largest.q_heads = Q_HEADS;
  largest.kv_heads = KV_HEADS;
  largest.head_dim = HEAD_DIM;
  largest.max_requests = 1;
  largest.max_tokens = PROMPT_TOKENS;
  check(thrud_attention_workspace_size(context, &largest, &context->workspace_bytes));
  context->workspace = allocate(context, context->workspace_bytes);
}

static void make_layer(layer* self) {
  thrud_context* context = &self->context;
  make_cache(self);
  make_workspace(context);
  self->q = make_tensor(context, THRUD_DTYPE_BF16, Q_HEADS);
  self->k = make_tensor(context, THRUD_DTYPE_BF16, KV_HEADS);
  self->v = make_tensor(context, THRUD_DTYPE_BF16, KV_HEADS);
  self->out = make_tensor(context, THRUD_DTYPE_FP32, Q_HEADS);
  self->slots = allocate(context, PROMPT_TOKENS * sizeof(int64_t));
  self->length = allocate(context, sizeof(int32_t));
  *self->length = 0;
  self->page_table = allocate(context, PAGES * sizeof(int32_t));
  for (int i = 0; i < PAGES; ++i) self->page_table[i] = PAGES - 1 - i; /* Any order will do. */
}

/* Before any token is stored: a calibration belongs to its pages. */
static void calibrate(layer* self) {
  const size_t channels = (size_t)KV_HEADS * HEAD_DIM;
  thrud_calibration_sums sums = THRUD_INIT(thrud_calibration_sums);
  sums.kv_heads = KV_HEADS;
  sums.head_dim = HEAD_DIM;
  sums.sums = self->sums = allocate(&self->context, 3 * channels * sizeof(double));
  for (size_t i = 0; i < 3 * channels; ++i) sums.sums[i] = 0;
  for (int batch = 0; batch < 3; ++batch) {
    invent_tokens(self, PROMPT_TOKENS);
    check(thrud_calibration_add(&self->context, &sums, &self->q, &self->k));
    synchronize(&self->context);
  }
  float* offset = allocate(&self->context, channels * sizeof(float));
  float* gain = allocate(&self->context, channels * sizeof(float));
  check(thrud_calibration_fit(&sums, offset, gain));
  self->cache.key_offset = offset;
  self->cache.key_gain = gain;
}

/* Only the contents of arrays differ from one decode step to the next, so a graph can replay. */
static thrud_attention_args next_step(layer* self, int tokens) {
  invent_tokens(self, tokens);
  for (int token = 0; token < tokens; ++token) {
    const int position = (*self->length)++;
    self->slots[token] =
        (int64_t)self->page_table[position / PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE;
  }
  thrud_attention_args args = THRUD_INIT(thrud_attention_args);
  args.requests = 1;
  args.cache = &self->cache;
  args.q = &self->q;
  args.out = &self->out;
  args.page_table = self->page_table;
  args.max_pages = PAGES;
  args.seq_lens = self->length;
  args.k = &self->k; /* These three make the call store the new tokens first. */
  args.v = &self->v;
  args.slots = self->slots;
  return args;
}

/* The relative L2 error of the latest step. */
static double error_of(const layer* self, thrud_attention_args args) {
  static double expected[PROMPT_TOKENS * Q_HEADS * HEAD_DIM];
  synchronize(&self->context);
  args.k = args.v = NULL;
  args.slots = NULL;
  check(thrud_attention_reference(&args, expected, NULL));
  double error = 0;
  double norm = 0;
  for (int64_t i = 0; i < self->out.tokens * Q_HEADS * HEAD_DIM; ++i) {
    error += pow(((const float*)self->out.data)[i] - expected[i], 2);
    norm += pow(expected[i], 2);
  }
  if (!(error <= 0.005 * 0.005 * norm)) fail("the output is over 0.5% from the reference");
  return sqrt(error / norm);
}

int main(int argc, char** argv) {
  static layer self;
  self.context = (thrud_context)THRUD_INIT(thrud_context);
  if (argc > 2 || (argc == 2 && strcmp(argv[1], "cuda") != 0)) fail("usage: decode [cuda]");
  if (argc == 2 && !use_gpu(&self.context)) {
    puts("There is no GPU, or Thrud was built without CUDA.");
    return EXIT_NO_GPU;
  }
  check(thrud_check_context(&self.context));
  make_layer(&self);
  calibrate(&self);

  const thrud_attention_args prefill = next_step(&self, PROMPT_TOKENS);
  check(thrud_attention(&self.context, &prefill));
  printf("prefilled %d tokens, error %.4f%%\n", PROMPT_TOKENS, 100 * error_of(&self, prefill));

  void* graph = NULL;
  double worst = 0;
  for (int token = 0; token < NEW_TOKENS; ++token) {
    const thrud_attention_args decode = next_step(&self, 1);
    attend_again(&self.context, &decode, &graph);
    worst = fmax(worst, error_of(&self, decode));
  }
  printf("decoded %d tokens, error at most %.4f%%\n", NEW_TOKENS, 100 * worst);
  return EXIT_SUCCESS;
}

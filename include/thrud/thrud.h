/* Thrud: paged attention over 6-bit, fp8 and 16-bit KV caches, on NVIDIA GPUs and on the CPU.
 *
 * Conventions
 * - Every struct begins with its own size. Start from THRUD_INIT(type): zero is each option's
 *   default. A struct from a newer header is accepted if the fields unknown here are zero.
 * - Structs live in host memory and are read only during the call. The arrays that they point to
 *   live on the context's device, unless a comment says "host".
 * - Calls are thread-safe. None throws, exits, allocates device memory, synchronises or reads a
 *   device array on the host, so those that launch work can be captured in a CUDA graph.
 * - A call that is refused has changed nothing, and thrud_last_error() says why.
 *
 * SPDX-License-Identifier: Apache-2.0 */
#ifndef THRUD_THRUD_H
#define THRUD_THRUD_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define THRUD_VERSION "0.1.0"

#define THRUD_API __attribute__((visibility("default")))

/* thrud_cache cache = THRUD_INIT(thrud_cache); */
#define THRUD_INIT(type) {.struct_size = sizeof(type)}

/* ---- Status ---------------------------------------------------------------------------------- */

typedef int32_t thrud_status;
enum {
  THRUD_OK = 0,
  THRUD_INVALID_ARGUMENT = 1,
  THRUD_UNSUPPORTED = 2, /* Well formed, but not served by this build or on this device. */
  THRUD_WORKSPACE_TOO_SMALL = 3,
  THRUD_DEVICE_ERROR = 4,
  THRUD_INTERNAL_ERROR = 5
};

/* Why this thread's latest failed call failed. Valid until the thread's next call. */
THRUD_API const char* thrud_last_error(void);

/* ---- The build ------------------------------------------------------------------------------- */

THRUD_API const char* thrud_version(void);

/* The CUDA architectures compiled in, such as "80,90a". Empty in a CPU-only build. */
THRUD_API const char* thrud_cuda_architectures(void);

/* ---- Where a call runs ----------------------------------------------------------------------- */

typedef int32_t thrud_device_type;
enum { THRUD_DEVICE_CPU = 0, THRUD_DEVICE_CUDA = 1 };

enum { THRUD_COUNTER_COUNT = 4096 };

typedef struct thrud_context {
  uint32_t struct_size;
  thrud_device_type device_type;
  int32_t device_index; /* CUDA only. */
  int32_t threads;      /* CPU only, at most 1,024. 0: OpenMP's default. */
  void* stream;         /* CUDA only: a cudaStream_t. */

  /* Scratch for thrud_attention, 16-byte aligned. It needs no clearing, and calls that may
   * overlap each need their own. */
  void* workspace;
  int64_t workspace_bytes;

  /* CUDA only, optional: THRUD_COUNTER_COUNT values, zeroed once by the caller and left zero by
   * every call. Attention then merges its splits inside the same launch. That saves a launch but
   * gives each merge to one thread block, so it suits batches, not one long request. It has no
   * effect on a batch-invariant call. */
  int32_t* counters;

  /* For tests and comparisons (host string). On the CPU, the instruction set: "portable", "avx2" or
   * "avx512". On CUDA, the GPU whose tiles to use, such as "orin". NULL: the best for the device.
   */
  const char* platform;
  int32_t sm_count; /* CUDA only: size the grid for this many multiprocessors. 0: the device's. */
  int32_t reserved;
} thrud_context;

/* THRUD_OK if this build can run on the context's device. */
THRUD_API thrud_status thrud_check_context(const thrud_context* context);

/* ---- Tensors --------------------------------------------------------------------------------- */

typedef int32_t thrud_dtype;
enum { THRUD_DTYPE_BF16 = 0, THRUD_DTYPE_FP16 = 1, THRUD_DTYPE_FP32 = 2 };

/* A [tokens, heads, dim] tensor whose last axis is contiguous. Strides count elements. */
typedef struct thrud_tensor {
  uint32_t struct_size;
  thrud_dtype dtype;
  void* data;
  int64_t tokens;
  int32_t heads;
  int32_t dim;
  int64_t token_stride; /* 0: heads * head_stride. */
  int64_t head_stride;  /* 0: dim. */
} thrud_tensor;

/* ---- Caches ---------------------------------------------------------------------------------- */

/* An id names its bytes for good; docs/formats.md gives them. */
typedef int32_t thrud_format;
enum {
  THRUD_FORMAT_BF16 = 0,
  THRUD_FORMAT_FP16 = 1,
  THRUD_FORMAT_FP8 = 2, /* e4m3, with a scale a tensor or a head. Saturates. */
  THRUD_FORMAT_FP6 = 3  /* e2m3, packed, with a scale a row and transformed keys. */
};

/* Formats are numbered from 0 to thrud_format_count() - 1. */
THRUD_API int32_t thrud_format_count(void);

/* "bf16", "fp16", "fp8" or "fp6". NULL for an unknown id. */
THRUD_API const char* thrud_format_name(thrud_format format);

/* 1 if the format has a layout of its own and takes a calibration, otherwise 0. */
THRUD_API int32_t thrud_format_is_packed(thrud_format format);

/* The bytes of one page, K and V together. Fails, naming the limit, for a shape that is not
 * supported: head_dim is 64, 128 or 256, and page_size a multiple of 16. */
THRUD_API thrud_status thrud_page_bytes(thrud_format format, int32_t page_size, int32_t kv_heads,
                                        int32_t head_dim, int64_t* bytes);

/* A description of the caller's memory. Pointers and strides are multiples of 16 bytes. */
typedef struct thrud_cache {
  uint32_t struct_size;
  thrud_format format;
  int32_t num_pages;
  int32_t page_size;
  int32_t kv_heads;
  int32_t head_dim;
  int32_t v_head_dim; /* 0 or head_dim. */
  int32_t reserved;

  /* Strides count bytes. A packed format keeps K and V together under k, k_page_stride and
   * k_head_stride, and ignores the other five fields. */
  void* k;
  int64_t k_page_stride;
  int64_t k_token_stride;
  int64_t k_head_stride;
  void* v;
  int64_t v_page_stride;
  int64_t v_token_stride;
  int64_t v_head_stride;

  /* fp8 only: a value is its stored number times the scale. NULL: 1. Read when a kernel runs. */
  const float* k_scale;
  const float* v_scale;
  int32_t k_scale_per_head; /* 0: one scale. 1: [kv_heads]. */
  int32_t v_scale_per_head;

  /* Packed formats only: the calibration, each [kv_heads, head_dim]. NULL: offset 0, gain 1. Read
   * when a kernel runs. Changing them voids the stored tokens. */
  const float* key_offset;
  const float* key_gain;
} thrud_cache;

/* Sets the pointers and strides of a cache whose format and shape are filled in, for Thrud's own
 * layout at `data`. page_stride is at least thrud_page_bytes(), or 0 for exactly that. */
THRUD_API thrud_status thrud_cache_bind(thrud_cache* cache, void* data, int64_t page_stride);

/* Stores k and v, each [tokens, kv_heads, head_dim], at slots[token] = page * page_size + offset.
 * Slot -1 is skipped. Any other slot outside the cache is an error on the CPU, and skipped on CUDA.
 * CUDA takes bf16 and fp16, and for a 16-bit cache only the cache's own type. */
THRUD_API thrud_status thrud_append(const thrud_context* context, const thrud_cache* cache,
                                    const thrud_tensor* k, const thrud_tensor* v,
                                    const int64_t* slots);

/* Fills k and v with what attention sees at `slots`, every transform undone. Slot -1 gives 0. Any
 * other slot outside the cache is an error on the CPU, and gives NaN on CUDA. */
THRUD_API thrud_status thrud_read(const thrud_context* context, const thrud_cache* cache,
                                  const int64_t* slots, const thrud_tensor* k,
                                  const thrud_tensor* v);

/* ---- Attention ------------------------------------------------------------------------------- */

/* docs/attention.md defines the result exactly. */
typedef struct thrud_attention_args {
  uint32_t struct_size;
  int32_t requests;
  const thrud_cache* cache;
  const thrud_tensor* q;   /* [tokens, q_heads, head_dim]; types as for thrud_append. */
  const thrud_tensor* out; /* Shaped like q, of any type. Must not overlap an input. */
  float* lse;              /* Optional [tokens, q_heads]: the natural log of each denominator. */

  const int32_t* page_table; /* [requests, max_pages]. */
  int64_t page_table_stride; /* Elements between rows. 0: max_pages. */
  int32_t max_pages;
  int32_t max_q_len;       /* A hint for choosing tiles. Any value gives the right result. */
  const int32_t* seq_lens; /* [requests], counting this step's tokens. */
  const int32_t* q_starts; /* [requests + 1]. NULL: the requests share the rows equally. */

  /* All three or none: thrud_append runs first. */
  const thrud_tensor* k;
  const thrud_tensor* v;
  const int64_t* slots;

  float scale;   /* 0: 1 / sqrt(head_dim). */
  float softcap; /* 0: none. */
  int32_t non_causal;
  int32_t window;           /* 0: none. Otherwise a row's own position and window - 1 others. */
  const uint8_t* causal;    /* Optional [requests] flags, in place of non_causal. */
  const float* sinks;       /* Optional [q_heads]: one more logit in each denominator. */
  const int64_t* tree_mask; /* Optional [tokens]: bit j shows the step's token j. At most 64. */
  int32_t batch_invariant;  /* 1: a request's bits do not depend on the other requests. */
  int32_t reserved;
} thrud_attention_args;

/* A length past the page table, a page id outside the cache or a tree of more than 64 tokens is an
 * error on the CPU. CUDA cannot know without synchronising, and gives that request NaN. */
THRUD_API thrud_status thrud_attention(const thrud_context* context,
                                       const thrud_attention_args* args);

/* The largest calls that a workspace must serve. Context length plays no part. */
typedef struct thrud_attention_shape {
  uint32_t struct_size;
  thrud_format format;
  int32_t q_heads;
  int32_t kv_heads;
  int32_t head_dim;
  int32_t max_requests;
  int64_t max_tokens; /* Rows of q. */
  int32_t batch_invariant;
  int32_t reserved;
} thrud_attention_shape;

/* The size holds for contexts with the same device, threads, platform and sm_count. */
THRUD_API thrud_status thrud_attention_workspace_size(const thrud_context* context,
                                                      const thrud_attention_shape* shape,
                                                      int64_t* bytes);

/* Describes, for people, the kernel that serves max_requests equal requests of this shape. `name`
 * is a host buffer of `capacity` bytes; 128 are enough. */
THRUD_API thrud_status thrud_attention_kernel_name(const thrud_context* context,
                                                   const thrud_attention_shape* shape, char* name,
                                                   int64_t capacity);

/* The same attention in float64, slowly, over host memory, to check results against. It writes
 * contiguous `out` and optional `lse`, and ignores args->out and args->lse. It does not append. */
THRUD_API thrud_status thrud_attention_reference(const thrud_attention_args* args, double* out,
                                                 double* lse);

/* Joins attention over two disjoint sets of keys. The outputs may be either input's memory. */
typedef struct thrud_merge_args {
  uint32_t struct_size;
  int32_t reserved;
  const thrud_tensor* out_a;
  const float* lse_a; /* Each LSE is a contiguous [tokens, heads]. */
  const thrud_tensor* out_b;
  const float* lse_b;
  const thrud_tensor* out;
  float* lse; /* Optional. */
} thrud_merge_args;

THRUD_API thrud_status thrud_merge(const thrud_context* context, const thrud_merge_args* args);

/* ---- Calibration ----------------------------------------------------------------------------- */

/* One layer's running sums over samples of q and k, taken after RoPE. Start with all at zero. */
typedef struct thrud_calibration_sums {
  uint32_t struct_size;
  int32_t kv_heads;
  int32_t head_dim;
  int32_t reserved;
  int64_t key_count;   /* Rows summed for each KV head. */
  int64_t query_count; /* The same for q, whose heads count towards the KV head that they read. */
  double* sums;        /* [3, kv_heads, head_dim]: of k, of k squared and of q squared. */
} thrud_calibration_sums;

/* Adds q [tokens, q_heads, head_dim] and k [tokens, kv_heads, head_dim], of any type. */
THRUD_API thrud_status thrud_calibration_add(const thrud_context* context,
                                             thrud_calibration_sums* sums, const thrud_tensor* q,
                                             const thrud_tensor* k);

/* Fits offset and gain, each [kv_heads, head_dim], from two keys or more. All arrays are host
 * memory here: copy sums made on a GPU back first. */
THRUD_API thrud_status thrud_calibration_fit(const thrud_calibration_sums* sums, float* offset,
                                             float* gain);

/* ---- Linear layers --------------------------------------------------------------------------- */

typedef int32_t thrud_weight_format;
enum {
  THRUD_WEIGHT_PLAIN = 0, /* Of the call's dtype. */
  THRUD_WEIGHT_FP8 = 1,   /* e4m3. Its two NaN codes must not occur. */
  THRUD_WEIGHT_NVFP4 = 2  /* e2m1, two to a byte, low half first; an e4m3 scale for each 16. */
};

/* An [n, k] matrix, read as stored. It is fastest if every row is aligned to 16 bytes. */
typedef struct thrud_weight {
  uint32_t struct_size;
  thrud_weight_format format;
  int32_t n;
  int32_t k; /* A multiple of 8, or of 16 for NVFP4. At most 2^24. */
  const void* data;
  int64_t row_stride; /* Elements, or bytes if quantised. 0: no gaps. */

  const uint8_t* block_scales; /* NVFP4 only: [n, k / 16], not swizzled. */
  int64_t block_scale_stride;  /* 0: no gaps. */
  const float* scales;         /* Quantised only: a value is multiplied by its scale. NULL: 1. */
  int32_t scale_per_row;       /* 0: one scale. 1: [n]. */

  /* 1: no work that may still be running writes data or block_scales, so a GPU may start to read
   * them before the previous kernel ends. */
  int32_t constant;
} thrud_weight;

/* out = x weight^T + bias + residual, summed in float32 and rounded once. Strides count elements
 * between rows, and 0 means no gaps. */
typedef struct thrud_linear_args {
  uint32_t struct_size;
  thrud_dtype dtype; /* Of every array. CUDA takes bf16 and fp16. */
  int64_t rows;      /* At most 2^30. */
  const thrud_weight* weight;
  const void* x; /* [rows, k]. */
  int64_t x_stride;
  const void* bias;     /* Optional [n]. */
  const void* residual; /* Optional [rows, n]. */
  int64_t residual_stride;
  void* out; /* [rows, n]. It may be the residual, and must overlap no other input. */
  int64_t out_stride;

  /* CUDA only: tuned settings, which docs/linear.md describes. 0: by a heuristic. A setting that
   * the GPU cannot meet is cut down, so any values give a right result. */
  int32_t blocks;
  int32_t tile_rows;
  int32_t tile_depth;
  int32_t stages;

  int32_t row_invariant; /* 1: a row's bits depend neither on the other rows nor on the settings. */
  int32_t reserved;
} thrud_linear_args;

THRUD_API thrud_status thrud_linear(const thrud_context* context, const thrud_linear_args* args);

/* The same in float64, slowly, over host memory. It writes contiguous `out`, not args->out. */
THRUD_API thrud_status thrud_linear_reference(const thrud_linear_args* args, double* out);

/* A second projection, of weight->k columns of the first's output, from column `split` on. */
typedef struct thrud_chain_args {
  uint32_t struct_size;
  int32_t split;
  const thrud_weight* weight;
  void* out; /* [rows, weight->n]. */
  int64_t out_stride;
} thrud_chain_args;

enum { THRUD_CHAIN_WORKSPACE_BYTES = 2048 };

/* thrud_linear, and then the chain's projection. On CUDA, with plain weights and up to 16 rows,
 * this is one launch: the columns from `split` on, which should be few, and the second projection
 * run beside those before it. The context needs a workspace of THRUD_CHAIN_WORKSPACE_BYTES. */
THRUD_API thrud_status thrud_linear_overlapped(const thrud_context* context,
                                               const thrud_linear_args* args,
                                               const thrud_chain_args* chain);

/* Converts a plain weight of `dtype` to fp8: contiguous codes [n, k] and scales [n], each a row's
 * largest magnitude over 448. A row that is not finite gets a NaN scale. */
THRUD_API thrud_status thrud_quantize_weight(const thrud_context* context,
                                             const thrud_weight* weight, thrud_dtype dtype,
                                             uint8_t* codes, float* scales);

/* ---- Measuring ------------------------------------------------------------------------------- */

/* Reads `bytes` at `data` (both multiples of 16) and does nothing else: the time to compare a
 * memory-bound kernel with. */
THRUD_API thrud_status thrud_plain_read(const thrud_context* context, const void* data,
                                        int64_t bytes);

#ifdef __cplusplus
}
#endif

#endif /* THRUD_THRUD_H */

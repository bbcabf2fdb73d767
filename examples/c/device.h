/* What the example needs of its device: memory, waiting, and a call that is repeated. */
#ifndef THRUD_EXAMPLE_DEVICE_H
#define THRUD_EXAMPLE_DEVICE_H

#include <stdio.h>
#include <stdlib.h>
#include <thrud/thrud.h>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

static void fail(const char* reason) {
  (void)fprintf(stderr, "error: %s\n", reason);
  exit(EXIT_FAILURE);
}

static void check(thrud_status status) {
  if (status != THRUD_OK) fail(thrud_last_error());
}

#ifdef WITH_CUDA
static void check_cuda(cudaError_t error) {
  if (error != cudaSuccess) fail(cudaGetErrorString(error));
}
#endif

/* Returns 0 if there is no GPU to run on. */
static int use_gpu(thrud_context* context) {
  int count = 0;
  context->device_type = THRUD_DEVICE_CUDA;
#ifdef WITH_CUDA
  if (cudaGetDeviceCount(&count) != cudaSuccess || count == 0) return 0;
  cudaStream_t stream = NULL;
  check_cuda(cudaStreamCreate(&stream));
  context->stream = stream;
#endif
  return count;
}

/* Lasts as long as the process. On a GPU it is managed memory, which spares this example its
 * copies. An engine would use cudaMalloc. */
static void* allocate(const thrud_context* context, size_t bytes) {
  void* memory = NULL;
  if (context->device_type == THRUD_DEVICE_CPU) memory = malloc(bytes);
#ifdef WITH_CUDA
  if (context->device_type == THRUD_DEVICE_CUDA) {
    check_cuda(cudaMallocManaged(&memory, bytes, cudaMemAttachGlobal));
  }
#endif
  if (memory == NULL) fail("out of memory");
  return memory;
}

static void synchronize(const thrud_context* context) {
  (void)context;
#ifdef WITH_CUDA
  if (context->device_type == THRUD_DEVICE_CUDA) check_cuda(cudaStreamSynchronize(context->stream));
#endif
}

/* On a GPU, the first call captures a graph in `*graph`, and every call replays it. */
static void attend_again(const thrud_context* context, const thrud_attention_args* args,
                         void** graph) {
  (void)graph;
  if (context->device_type == THRUD_DEVICE_CPU) {
    check(thrud_attention(context, args));
    return;
  }
#ifdef WITH_CUDA
  if (*graph == NULL) {
    cudaGraph_t captured = NULL;
    cudaGraphExec_t executable = NULL;
    check_cuda(cudaStreamBeginCapture(context->stream, cudaStreamCaptureModeGlobal));
    check(thrud_attention(context, args));
    check_cuda(cudaStreamEndCapture(context->stream, &captured));
    check_cuda(cudaGraphInstantiate(&executable, captured, 0));
    check_cuda(cudaGraphDestroy(captured));
    *graph = executable;
  }
  check_cuda(cudaGraphLaunch(*graph, context->stream));
#endif
}

#endif /* THRUD_EXAMPLE_DEVICE_H */

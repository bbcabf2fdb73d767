#include <cuda_runtime.h>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>

#include "support/gpu.h"

namespace thrud_test::gpu {
namespace {

void check(cudaError_t error) {
  if (error != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
  }
}

cudaStream_t new_stream() {
  cudaStream_t made = nullptr;
  check(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
  return made;
}

cudaStream_t main_stream() {
  static cudaStream_t made = new_stream();
  return made;
}

__device__ void spin(int64_t cycles) {
  const int64_t end = clock64() + cycles;
  while (clock64() < end) __nanosleep(200);
}

__global__ void copy_late_kernel(int* to, const int* from, int64_t count) {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  spin(20'000);
  for (int64_t i = threadIdx.x; i < count; i += blockDim.x) to[i] = from[i];
}

__global__ void differences_kernel(const int* a, const int* b, int64_t words, uint32_t* count) {
  for (int64_t i = threadIdx.x; i < words; i += blockDim.x) {
    if (a[i] != b[i]) atomicAdd(count, 1U);
  }
}

__global__ void busy_kernel() { spin(int64_t{10'000} * (blockIdx.x % 8)); }

cudaGraph_t record(const std::function<void()>& work) {
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(main_stream(), cudaStreamCaptureModeGlobal));
  try {
    work();
  } catch (...) {
    cudaStreamEndCapture(main_stream(), &graph);  // Later tests use the same stream.
    throw;
  }
  check(cudaStreamEndCapture(main_stream(), &graph));
  return graph;
}

}  // namespace

bool present() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
}

void* stream() { return main_stream(); }

void* allocate(int64_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return memory;
}

void release(void* memory) { cudaFree(memory); }

void fill(void* memory, uint8_t byte, int64_t bytes) {
  check(cudaMemsetAsync(memory, byte, bytes, main_stream()));
}

void copy(void* to, const void* from, int64_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, main_stream()));
  check(cudaStreamSynchronize(main_stream()));
}

void copy_late(void* to, const void* from, int64_t bytes) {
  copy_late_kernel<<<1, 1024, 0, main_stream()>>>(static_cast<int*>(to),
                                                  static_cast<const int*>(from), bytes / 4);
  check(cudaGetLastError());
}

void count_differences(const void* a, const void* b, int64_t bytes, uint32_t* count) {
  differences_kernel<<<1, 1024, 0, main_stream()>>>(static_cast<const int*>(a),
                                                    static_cast<const int*>(b), bytes / 4, count);
  check(cudaGetLastError());
}

void disturb() {
  static cudaStream_t other = new_stream();
  busy_kernel<<<100, 1024, 40 << 10, other>>>();
  check(cudaGetLastError());
}

std::function<void()> capture(const std::function<void()>& work) {
  cudaGraph_t graph = record(work);
  cudaGraphExec_t made = nullptr;
  check(cudaGraphInstantiate(&made, graph));
  check(cudaGraphDestroy(graph));
  const std::shared_ptr<CUgraphExec_st> executable(made, cudaGraphExecDestroy);
  return [executable] { check(cudaGraphLaunch(executable.get(), main_stream())); };
}

int count_dependent_launches(const std::function<void()>& work) {
  constexpr size_t kMostEdges = 16;
  cudaGraphNode_t from[kMostEdges];
  cudaGraphNode_t to[kMostEdges];
  cudaGraphEdgeData edges[kMostEdges];
  size_t count = kMostEdges;
  cudaGraph_t graph = record(work);
#if CUDART_VERSION >= 13000
  check(cudaGraphGetEdges(graph, from, to, edges, &count));
#else
  check(cudaGraphGetEdges_v2(graph, from, to, edges, &count));
#endif
  check(cudaGraphDestroy(graph));
  return static_cast<int>(std::count_if(edges, edges + count, [](const cudaGraphEdgeData& edge) {
    return edge.type == cudaGraphDependencyTypeProgrammatic;
  }));
}

}  // namespace thrud_test::gpu

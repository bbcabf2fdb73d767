// Launching a kernel.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "core/error.h"
#include "cuda/cuda.h"

namespace thrud::cuda {

inline constexpr int kMaxDevices = 64;

inline void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  (void)cudaGetLastError();
  fail(Fault::kDevice, "CUDA failed ", doing, ": ", cudaGetErrorString(status));
}

// Through the runtime, so that the library loads where there is no driver.
template <class Function>
Function* driver_function(const char* name) {
  constexpr unsigned kCuda12 = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, kCuda12, cudaEnableDefault, nullptr),
        "to find a driver function");
  return reinterpret_cast<Function*>(function);
}

// Allows a kernel all the shared memory there is. Small kernels get the same split of L1 and shared
// memory as large ones, since kernels with different splits cannot share a multiprocessor.
void allow_shared_memory(const void* kernel, int device);

struct Grid {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;
  int cluster = 1;  // Blocks along x that run together. Over 1 needs sm_90.
};

// Every kernel must call ptx::wait_for_predecessor() before it writes, or relies on what it reads.
template <auto kKernel, class... Arguments>
void launch(const Queue& queue, const Grid& grid, const Arguments&... arguments) {
  static std::atomic<bool> prepared[kMaxDevices];
  if (!prepared[queue.device].load(std::memory_order_acquire)) {
    allow_shared_memory(reinterpret_cast<const void*>(kKernel), queue.device);
    prepared[queue.device].store(true, std::memory_order_release);
  }
  cudaLaunchAttribute attributes[2]{};
  unsigned count = 0;
  if (queue.dependent_launch) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{grid.blocks,
                                  dim3(grid.threads),
                                  static_cast<size_t>(grid.shared_bytes),
                                  static_cast<cudaStream_t>(queue.stream),
                                  attributes,
                                  count};
  check(cudaLaunchKernelEx(&config, kKernel, arguments...), "to launch a kernel");
}

}  // namespace thrud::cuda

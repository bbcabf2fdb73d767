#include <cuda.h>

#include <mutex>

#include "cuda/driver.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/arch.cuh"

namespace thrud::cuda {
namespace {

// Never run. Its attributes tell which of the build's architectures a device loads.
constexpr int kThreadsWithWgmma = 128;
__global__ void __launch_bounds__(ptx::kHasWgmma ? kThreadsWithWgmma : ptx::kWarpSize) marker() {}

void refuse_old_driver(cudaError_t status) {
  if (status != cudaErrorInsufficientDriver && status != cudaErrorCallRequiresNewerDriver &&
      status != cudaErrorUnsupportedPtxVersion) {
    return;
  }
  int driver = 0;
  (void)cudaDriverGetVersion(&driver);
  (void)cudaGetLastError();
  fail(Fault::kDevice, "no CUDA device can be used: ", driver_remedy(driver, CUDART_VERSION));
}

DeviceInfo query(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "to describe the GPU");
  cudaFuncAttributes code{};
  const cudaError_t found = cudaFuncGetAttributes(&code, marker);
  refuse_old_driver(found);
  if (found == cudaErrorNoKernelImageForDevice || found == cudaErrorInvalidDeviceFunction) {
    (void)cudaGetLastError();
    code.ptxVersion = 0;
  } else {
    check(found, "to load Thrud's kernels");
    if (ptx::kStandsInFor != 0) code.ptxVersion = ptx::kStandsInFor;
  }
  return {properties.name,
          properties.major * 10 + properties.minor,
          code.ptxVersion,
          code.maxThreadsPerBlock == kThreadsWithWgmma,
          properties.multiProcessorCount,
          static_cast<int>(properties.sharedMemPerBlockOptin),
          static_cast<int>(properties.sharedMemPerMultiprocessor)};
}

int device_count() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  refuse_old_driver(status);
  if (status != cudaSuccess) {
    (void)cudaGetLastError();
    fail(Fault::kDevice, "no CUDA device can be used: ", cudaGetErrorString(status));
  }
  return lesser(count, kMaxDevices);
}

CUcontext current_context() {
  static auto* const get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  get(&context);
  return context;
}

}  // namespace

const DeviceInfo& device_info(int index) {
  static std::once_flag asked[kMaxDevices];
  static DeviceInfo known[kMaxDevices];
  std::call_once(asked[index], [&] { known[index] = query(index); });
  return known[index];
}

// It restores the context, not the device: setting device 0 on a thread that had none would
// create a context there, at the cost of hundreds of megabytes.
DeviceScope::DeviceScope(int index) {
  static const int count = device_count();
  require(index >= 0 && index < count, "context.device_index is ", index, " but there are ", count,
          " CUDA devices");
  int current = 0;
  check(cudaGetDevice(&current), "to find the current GPU");
  if (current == index) return;
  previous_context_ = current_context();
  static auto* const set = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  check(cudaSetDevice(index), "to select the GPU");
  restore_ = [](void* context) { set(static_cast<CUcontext>(context)); };
}

DeviceScope::~DeviceScope() {
  if (restore_ != nullptr) restore_(previous_context_);
}

void allow_shared_memory(const void* kernel, int device) {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "to load a kernel");
  const int dynamic =
      device_info(device).shared_per_block - static_cast<int>(attributes.sharedSizeBytes);
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic),
        "to raise a kernel's shared memory");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "to raise a kernel's shared memory");
}

}  // namespace thrud::cuda

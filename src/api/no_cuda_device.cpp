// Takes cuda_device.cpp's place in a CPU-only build.
#include "api/device.h"
#include "core/error.h"

namespace thrud::api {

std::unique_ptr<Device> open_cuda(const thrud_context& /*context*/) {
  fail(Fault::kUnsupported,
       "this is a CPU-only build of Thrud, with no CUDA kernels; build it again with nvcc on PATH "
       "and THRUD_CUDA_ARCHS set to the GPU's architecture, such as 90");
}

}  // namespace thrud::api

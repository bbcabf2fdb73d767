// What a user can do when the NVIDIA driver does not serve this build. It needs no CUDA header.
#pragma once

#include <string>

namespace thrud::cuda {

// Versions are in CUDA's form: 12050 is 12.5. A driver of 0 is none.
inline std::string driver_remedy(int driver, int toolkit) {
  constexpr int kOldestToolkit = 12050;  // As in cmake/CudaArchitectures.cmake.
  const auto major = [](int version) { return version / 1000; };
  const auto text = [&](int version) {
    return "CUDA " + std::to_string(major(version)) + "." + std::to_string(version % 1000 / 10);
  };
  if (driver == 0) {
    return "no NVIDIA driver was found; install one, or give the container access to the GPU";
  }
  std::string update = "the NVIDIA driver is for " + text(driver) + ", but Thrud was built with " +
                       text(toolkit) + "; update the driver";
  if (major(driver) < major(kOldestToolkit)) return update;

  // A driver loads the machine code of any toolkit with its own major version.
  return update + ", or build Thrud again for this GPU with " +
         text(driver < kOldestToolkit ? kOldestToolkit : driver);
}

}  // namespace thrud::cuda

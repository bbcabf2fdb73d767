// What the architecture being compiled has, and control of dependent launches.
#pragma once

#include <cstdint>

#define THRUD_DEVICE __device__ __forceinline__

namespace thrud::cuda::ptx {

#ifdef __CUDA_ARCH__
inline constexpr int kCapability = __CUDA_ARCH__ / 10;
#else
inline constexpr int kCapability = 0;
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHasWgmma = true;
#else
inline constexpr bool kHasWgmma = false;
#endif

inline constexpr bool kHasDependentLaunch = kCapability >= 90;
inline constexpr bool kHasBulkCopy = kCapability >= 90;
inline constexpr bool kHasStoreMatrix = kCapability >= 90;
inline constexpr bool kHasFp8Convert = kCapability >= 89;

inline constexpr int kWarpSize = 32;
inline constexpr uint32_t kAllLanes = ~0U;

THRUD_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
THRUD_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }
THRUD_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
THRUD_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }

// For a value that is the same in every lane. Knowing so, the compiler keeps it in a uniform
// register.
template <class T>
THRUD_DEVICE T uniform(T x) {
  return __shfl_sync(kAllLanes, x, 0);
}

// Keeps the compiler from working out what follows from x ahead of a loop, and holding it all in
// registers.
THRUD_DEVICE uint32_t here(uint32_t x) {
  asm volatile("" : "+r"(x));
  return x;
}

// Returns once all earlier work in the stream is done and visible.
THRUD_DEVICE void wait_for_predecessor() {
  if constexpr (kHasDependentLaunch) asm volatile("griddepcontrol.wait;" ::: "memory");
}

THRUD_DEVICE void let_successor_start() {
  if constexpr (kHasDependentLaunch) asm volatile("griddepcontrol.launch_dependents;");
}

// For a kernel with nothing to do early.
THRUD_DEVICE void take_turn() {
  let_successor_start();
  wait_for_predecessor();
}

}  // namespace thrud::cuda::ptx

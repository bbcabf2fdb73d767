// What the architecture being compiled has, and control of dependent launches.
#pragma once

#include <cstdint>

#define THRUD_DEVICE __device__ __forceinline__

namespace thrud::cuda::ptx {

// A test build can make a later GPU's choices in an earlier one's instructions.
#ifdef THRUD_STANDS_IN_FOR
inline constexpr int kStandsInFor = THRUD_STANDS_IN_FOR;
#else
inline constexpr int kStandsInFor = 0;
#endif

#ifdef __CUDA_ARCH__
inline constexpr int kCapability = kStandsInFor != 0 ? kStandsInFor : __CUDA_ARCH__ / 10;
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

// The same for a condition. A branch on it then needs no code for lanes that part.
THRUD_DEVICE bool uniform(bool x) { return __any_sync(kAllLanes, static_cast<int>(x)) != 0; }

// Ends the thread here, where a jump to the kernel's end would wait for the instruction cache.
THRUD_DEVICE void exit_if(bool condition) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %0, 0; @p exit; }" ::"r"(static_cast<int>(condition))
               : "memory");
}

// True in one lane of a whole warp. It needs sm_90.
THRUD_DEVICE bool is_elected() {
  int elected = 0;
  asm volatile("{ .reg .pred one; elect.sync _|one, -1; selp.s32 %0, 1, 0, one; }" : "=r"(elected));
  return elected != 0;
}

// Keeps the compiler from working out what follows from x ahead of a loop, and holding it all in
// registers.
THRUD_DEVICE uint32_t here(uint32_t x) {
  asm volatile("" : "+r"(x));
  return x;
}

template <class T>
THRUD_DEVICE T* here(T* x) {
  asm volatile("" : "+l"(x));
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

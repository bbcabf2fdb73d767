#include "cuda/launch.cuh"
#include "cuda/ptx/arch.cuh"

namespace thrud::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kBlocksPerSm = 2;
constexpr int kLoadsInFlight = 4;

// The kernel writes here in one case in 2^32, which keeps the compiler from dropping the loads.
[[maybe_unused]] __device__ uint32_t sink;

__global__ void __launch_bounds__(kThreads) read_all(const uint4* data, int64_t count) {
  ptx::take_turn();
  constexpr int64_t kBatch = int64_t{kThreads} * kLoadsInFlight;
  uint32_t folded = 0;
  for (int64_t first = blockIdx.x * kBatch + threadIdx.x; first < count;
       first += gridDim.x * kBatch) {
    uint4 loaded[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int64_t index = first + int64_t{i} * kThreads;
      if (index < count) loaded[i] = __ldcs(data + index);
    }
#pragma unroll
    for (const uint4& x : loaded) folded ^= x.x ^ x.y ^ x.z ^ x.w;
  }
  if (folded == 0x9E3779B9) sink = folded;
}

}  // namespace

void plain_read(const void* data, int64_t bytes, const Queue& queue) {
  launch<read_all>(queue, {dim3(queue.sm_count * kBlocksPerSm), kThreads},
                   static_cast<const uint4*>(data), bytes / int64_t{sizeof(uint4)});
}

}  // namespace thrud::cuda

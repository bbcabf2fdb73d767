// A large projection and a small chain of two, in one launch.
#include <algorithm>
#include <cuda/atomic>

#include "cuda/launch.cuh"
#include "cuda/linear/linear.h"
#include "cuda/linear/plain_sums.cuh"
#include "cuda/linear/project.cuh"

namespace thrud::cuda {
namespace {

using projection::Job;

enum Part : uint8_t { kLarge, kSide, kSecond };

struct Jobs {
  Job of[3];
  uint64_t* flags;  // [reader, writer].
};

// A flag is raised by a value that no workspace holds by chance, and lowered by its one reader. So
// the flags need no clearing, on the first call or on a graph's replay.
constexpr uint64_t kRaised = 0xD1B54A32D192ED03;

// Returns once every block of the chain has written its columns of the first product.
THRUD_DEVICE void meet_chain(uint64_t* flags, int blocks) {
  using Flag = ::cuda::atomic_ref<uint64_t, ::cuda::thread_scope_device>;
  const int other = ptx::thread_index();
  __syncthreads();
  if (other < blocks) {
    Flag(flags[other * blocks + ptx::block_index()]).store(kRaised, ::cuda::memory_order_release);
  }
  __syncwarp();  // No lane may start to wait before all have raised their flags.
  if (other < blocks) {
    const Flag mine(flags[ptx::block_index() * blocks + other]);
    while (mine.load(::cuda::memory_order_acquire) != kRaised) {
    }
    mine.store(0, ::cuda::memory_order_relaxed);
  }
  __syncthreads();
}

template <Dtype kType>
__global__ void __launch_bounds__(kPlainThreads, 2)
    overlapped_tiles(const __grid_constant__ Jobs jobs) {
  __shared__ projection::RingBarriers barriers[2];
  static_assert(sizeof barriers <= kBarrierBytes);
  for (projection::RingBarriers& each : barriers) each.init(jobs.of[kLarge]);
  __syncthreads();
  const int chain_blocks = jobs.of[kSide].tiles.blocks;
  const bool in_chain = ptx::block_index() < chain_blocks;
  const int block = in_chain ? ptx::block_index() : ptx::block_index() - chain_blocks;
#pragma unroll 1
  for (int part = in_chain ? kSide : kLarge; part <= (in_chain ? kSecond : kLarge); ++part) {
    if (part == kSecond) meet_chain(jobs.flags, chain_blocks);
    projection::project<projection::PlainSums<kType, kNarrowXRows>>(
        jobs.of[part], nullptr, {block, 0, 0}, barriers[part == kSecond ? 1 : 0]);
  }
}

// The product with the plain weight's rows from `first` to `end`.
LinearProblem part_of(LinearProblem problem, int first, int end) {
  const int64_t offset = int64_t{first} * bytes_of(problem.dtype);
  problem.weight.values = problem.weight.values.from(first);
  problem.weight.n = end - first;
  if (problem.bias != nullptr) problem.bias += offset;
  problem.residual = problem.residual.from(0, offset);
  problem.out = problem.out.from(0, offset);
  return problem;
}

}  // namespace

void linear_overlapped(const OverlappedProblem& problem, const OverlappedLaunch& plan, void* flags,
                       const Queue& queue) {
  const Jobs jobs{{{part_of(problem.first, 0, problem.split), plan.large},
                   {part_of(problem.first, problem.split, problem.first.weight.n), plan.side},
                   {problem.second, plan.second}},
                  static_cast<uint64_t*>(flags)};
  const Grid grid{
      dim3(plan.side.tiles.blocks + plan.large.tiles.blocks), kPlainThreads,
      std::max({plan.large.shared_bytes, plan.side.shared_bytes, plan.second.shared_bytes})};
  if (problem.second.dtype == Dtype::kBf16) {
    launch<overlapped_tiles<Dtype::kBf16>>(queue, grid, jobs);
  } else {
    launch<overlapped_tiles<Dtype::kFp16>>(queue, grid, jobs);
  }
}

}  // namespace thrud::cuda

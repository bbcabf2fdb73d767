// Barriers among some of a block's threads, and the division of its registers. Hopper and later.
#pragma once

#include "cuda/ptx/memory.cuh"

namespace thrud::cuda::ptx {

// Lives in shared memory. A phase ends when the given number of threads have arrived.
class PhaseBarrier {
 public:
  THRUD_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  THRUD_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives once this thread's asynchronous copies so far have landed.
  THRUD_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // Only the phase's parity counts, so phase -1 is over from the start.
  THRUD_DEVICE void wait(int phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(address()),
        "r"(phase & 1)
        : "memory");
  }

 private:
  THRUD_DEVICE SharedAddress address() { return shared_address(&state_); }

  uint64_t state_;
};

// Barrier 0 is __syncthreads().
THRUD_DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

template <int kRegisters>
THRUD_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
THRUD_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace thrud::cuda::ptx

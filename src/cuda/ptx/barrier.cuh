// Barriers among some of a block's threads, and the division of its registers.
#pragma once

#include "cuda/ptx/memory.cuh"

// On sm_120, a bulk copy to shared::cluster calls into the driver, which then reserves gigabytes of
// stack. shared::cta is as new as that GPU: CUDA 12.8.
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
#define THRUD_OWN_SHARED "shared::cta"
#else
#define THRUD_OWN_SHARED "shared::cluster"
#endif

namespace thrud::cuda::ptx {

// Lives in shared memory. A phase ends when the given number of threads have arrived.
class PhaseBarrier {
 public:
  THRUD_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  THRUD_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives once this thread's asynchronous copies so far have landed.
  THRUD_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  // A whole warp calls this, and one lane arrives when the bytes have landed, or at once if `from`
  // is null. They are two neighbouring runs, which go to different places. The second may be empty.
  template <int kFirstBytes, int kSecondBytes>
  THRUD_DEVICE void copy_bulk(SharedAddress first, SharedAddress second, const uint8_t* from,
                              uint64_t policy) {
    if (!is_elected()) return;
    if (from == nullptr) return arrive();
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()),
                 "n"(kFirstBytes + kSecondBytes)
                 : "memory");
    start_copy(first, from, kFirstBytes, policy);
    if constexpr (kSecondBytes > 0) start_copy(second, from + kFirstBytes, kSecondBytes, policy);
  }

  // Only the phase's parity counts, so phase -1 is over from the start.
  THRUD_DEVICE void wait(int phase) {
#define THRUD_WAIT(how)                                  \
  asm volatile("{ .reg .pred done; again: mbarrier." how \
               ".parity.shared.b64 done, [%0], %1;"      \
               "@!done bra again; }" ::"r"(address()),   \
               "r"(phase & 1)                            \
               : "memory")
    if constexpr (kCapability >= 90) {
      THRUD_WAIT("try_wait");
    } else {
      THRUD_WAIT("test_wait");
    }
#undef THRUD_WAIT
  }

 private:
  THRUD_DEVICE SharedAddress address() { return shared_address(&state_); }

  THRUD_DEVICE void start_copy(SharedAddress to, const void* from, int bytes, uint64_t policy) {
    asm volatile("cp.async.bulk." THRUD_OWN_SHARED
                 ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(address()), "l"(policy)
                 : "memory");
  }

  uint64_t state_;
};

// Barrier 0 is __syncthreads().
THRUD_DEVICE void sync_threads(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The same, and whether any of those threads' `vote` is true.
THRUD_DEVICE bool sync_threads_or(int barrier, int threads, bool vote) {
  int any = 0;
  asm volatile(
      "{ .reg .pred own, any; setp.ne.s32 own, %3, 0; bar.red.or.pred any, %1, %2, own;"
      "selp.s32 %0, 1, 0, any; }"
      : "=r"(any)
      : "r"(barrier), "r"(threads), "r"(static_cast<int>(vote))
      : "memory");
  return any != 0;
}

// Counts towards such a barrier without waiting.
THRUD_DEVICE void arrive_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// These two need sm_90a.
template <int kRegisters>
THRUD_DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
THRUD_DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace thrud::cuda::ptx

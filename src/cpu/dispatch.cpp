// The choice of instruction set.
#include <omp.h>

#include "cpu/kernels.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace thrud::cpu {

#ifdef __x86_64__

namespace {

// Older compilers' __builtin_cpu_supports does not know F16C.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

bool claim_amx() {
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned edx = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &edx) != 0 &&
         (edx & kBf16AndTiles) == kBf16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

InstructionSet detect_best_set() {
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !has_f16c()) {
    return InstructionSet::kPortable;
  }
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512vnni");
  if (!avx512) return InstructionSet::kAvx2;
  const bool vbmi = __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("gfni");
  return vbmi ? InstructionSet::kAvx512Vbmi : InstructionSet::kAvx512;
}

}  // namespace

bool supports(InstructionSet set) {
  static const InstructionSet best = detect_best_set();
  return set <= best;
}

bool may_use_amx() {
  static const bool claimed = claim_amx();
  return claimed;
}

const Kernels& kernels_for(InstructionSet set) {
  if (set == InstructionSet::kAvx512Vbmi) return avx512_vbmi_kernels();
  if (set == InstructionSet::kAvx512) return avx512_kernels();
  return set == InstructionSet::kAvx2 ? avx2_kernels() : portable_kernels();
}

#elif defined(__aarch64__)

bool supports(InstructionSet set) {
  static const bool has_dot_products = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
  return set == InstructionSet::kPortable || (set == InstructionSet::kNeon && has_dot_products);
}

const Kernels& kernels_for(InstructionSet set) {
  return set == InstructionSet::kNeon ? neon_kernels() : portable_kernels();
}

#else

bool supports(InstructionSet set) { return set == InstructionSet::kPortable; }

const Kernels& kernels_for(InstructionSet /*set*/) { return portable_kernels(); }

#endif

int default_threads() { return omp_get_max_threads(); }

}  // namespace thrud::cpu

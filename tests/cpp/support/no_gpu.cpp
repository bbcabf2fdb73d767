// Stands in for gpu.cu in a CPU-only build, where the GPU tests are counted as skipped.
#include <cstdlib>

#include "support/gpu.h"

namespace thrud_test::gpu {

bool present() { return false; }

void* stream() { std::abort(); }
void* allocate(int64_t /*bytes*/) { std::abort(); }
void release(void* /*memory*/) { std::abort(); }
void fill(void* /*memory*/, uint8_t /*byte*/, int64_t /*bytes*/) { std::abort(); }
void copy(void* /*to*/, const void* /*from*/, int64_t /*bytes*/) { std::abort(); }
void copy_late(void* /*to*/, const void* /*from*/, int64_t /*bytes*/) { std::abort(); }
void count_differences(const void* /*a*/, const void* /*b*/, int64_t /*bytes*/,
                       uint32_t* /*count*/) {
  std::abort();
}
void disturb() { std::abort(); }
std::function<void()> capture(const std::function<void()>& /*work*/) { std::abort(); }
int count_dependent_launches(const std::function<void()>& /*work*/) { std::abort(); }

}  // namespace thrud_test::gpu

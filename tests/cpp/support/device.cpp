#include "support/device.h"

#include <cstdlib>
#include <cstring>
#include <new>
#include <stdexcept>

#include "support/gpu.h"

namespace thrud_test {
namespace {

void* allocate_on_host(int64_t bytes) {
  void* memory = nullptr;
  if (posix_memalign(&memory, 16, bytes) != 0) throw std::bad_alloc();
  return memory;
}

}  // namespace

void check(thrud_status status) {
  if (status != THRUD_OK) throw std::runtime_error(thrud_last_error());
}

thrud_context Device::context() const {
  thrud_context context = THRUD_INIT(thrud_context);
  context.device_type = type;
  context.platform = platform;
  if (is_gpu()) {
    context.stream = gpu::stream();
    context.sm_count = workers;
  } else {
    context.threads = workers;
  }
  return context;
}

Memory::Memory(const Device& device, int64_t bytes)
    : on_gpu_(device.is_gpu()), size_(bytes), data_(nullptr, on_gpu_ ? gpu::release : std::free) {
  if (bytes == 0) return;
  data_.reset(static_cast<uint8_t*>(on_gpu_ ? gpu::allocate(bytes) : allocate_on_host(bytes)));
}

void Memory::fill(uint8_t byte) {
  if (size_ == 0) return;
  if (on_gpu_) {
    gpu::fill(data(), byte, size_);
  } else {
    std::memset(data(), byte, size_);
  }
}

void Memory::write(const void* from) {
  if (size_ == 0) return;
  if (on_gpu_) {
    gpu::copy(data(), from, size_);
  } else {
    std::memcpy(data(), from, size_);
  }
}

void Memory::read(void* to, int64_t offset, int64_t bytes) const {
  if (bytes == 0) return;
  if (on_gpu_) {
    gpu::copy(to, data() + offset, bytes);
  } else {
    std::memcpy(to, data() + offset, bytes);
  }
}

std::vector<uint8_t> Memory::bytes() const {
  std::vector<uint8_t> all(size_);
  read(all.data(), 0, size_);
  return all;
}

}  // namespace thrud_test

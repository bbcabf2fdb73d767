// Where a test runs, and memory there.
#pragma once

#include <thrud/thrud.h>

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace thrud_test {

// Throws thrud_last_error() unless the call succeeded.
void check(thrud_status status);

struct Device {
  thrud_device_type type = THRUD_DEVICE_CPU;
  const char* platform = nullptr;
  int workers = 0;  // Threads or multiprocessors. 0: the default.

  [[nodiscard]] bool is_gpu() const { return type == THRUD_DEVICE_CUDA; }
  [[nodiscard]] Device with_workers(int count) const { return {type, platform, count}; }
  [[nodiscard]] thrud_context context() const;
};

// Exactly the bytes asked for, so that the sanitizers see an access past either end.
class Memory {
 public:
  Memory(const Device& device, int64_t bytes);

  [[nodiscard]] uint8_t* data() const { return data_.get(); }
  [[nodiscard]] int64_t size() const { return size_; }

  void fill(uint8_t byte);
  void write(const void* from);
  void read(void* to, int64_t offset, int64_t bytes) const;
  [[nodiscard]] std::vector<uint8_t> bytes() const;

 private:
  bool on_gpu_;
  int64_t size_;
  std::unique_ptr<uint8_t, void (*)(void*)> data_;
};

// Which copy of an array a pointer should lead to.
enum class Side : uint8_t { kDevice, kHost };

// An array on the device, with a copy on the host. An empty one gives null pointers.
template <class T>
class Array {
 public:
  Array(const Device& device, std::vector<T> values)
      : host_(std::move(values)), memory_(device, static_cast<int64_t>(host_.size() * sizeof(T))) {
    push();
  }

  [[nodiscard]] T* data(Side side = Side::kDevice) {
    if (host_.empty()) return nullptr;
    return side == Side::kHost ? host_.data() : reinterpret_cast<T*>(memory_.data());
  }

  [[nodiscard]] std::vector<T>& host() { return host_; }
  [[nodiscard]] Memory& memory() { return memory_; }

  void push() { memory_.write(host_.data()); }

  const std::vector<T>& pull() {
    memory_.read(host_.data(), 0, memory_.size());
    return host_;
  }

  void set(int64_t index, T value) {
    host_.at(index) = value;
    push();
  }

 private:
  std::vector<T> host_;
  Memory memory_;
};

}  // namespace thrud_test

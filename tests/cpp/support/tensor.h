// A [tokens, heads, dim] tensor on a device.
#pragma once

#include <functional>

#include "support/device.h"

namespace thrud_test {

struct TensorSpec {
  thrud_dtype dtype = THRUD_DTYPE_BF16;
  int tokens = 0;
  int heads = 1;
  int dim = 128;
  int token_gap = 0;  // Unused elements after each token and after each head. They hold NaN.
  int head_gap = 0;
};

using TensorValues = std::function<float(int token, int head, int channel)>;

// Normal numbers that follow from the seed.
TensorValues noise_values(uint64_t seed);

class Tensor {
 public:
  // Without values, it holds NaN.
  Tensor(const Device& device, const TensorSpec& spec, const TensorValues& values = nullptr);

  // Stays at one address, and may be edited.
  [[nodiscard]] thrud_tensor* get() { return &description_; }
  [[nodiscard]] thrud_tensor on_host();
  [[nodiscard]] Memory& memory() { return bytes_.memory(); }

  // What the device holds now, without the gaps. Throws if a gap was written.
  [[nodiscard]] std::vector<double> values();

 private:
  [[nodiscard]] uint8_t* row(int token, int head);

  TensorSpec spec_;
  Array<uint8_t> bytes_;
  thrud_tensor description_ = THRUD_INIT(thrud_tensor);
};

}  // namespace thrud_test

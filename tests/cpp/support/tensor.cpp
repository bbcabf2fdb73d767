#include "support/tensor.h"

#include <algorithm>
#include <stdexcept>

#include "core/tensor.h"
#include "support/random.h"

namespace thrud_test {
namespace {

constexpr uint8_t kNanByte = 0xFF;

thrud::Dtype type_of(const TensorSpec& spec) { return static_cast<thrud::Dtype>(spec.dtype); }
int64_t head_stride(const TensorSpec& spec) { return spec.dim + spec.head_gap; }
int64_t token_stride(const TensorSpec& spec) {
  return spec.heads * head_stride(spec) + spec.token_gap;
}

}  // namespace

TensorValues noise_values(uint64_t seed) {
  return [key = hash(0, seed)](int token, int head, int channel) {
    return noise(key, (int64_t{token} * 1024 + head) * 1024 + channel);
  };
}

Tensor::Tensor(const Device& device, const TensorSpec& spec, const TensorValues& values)
    : spec_(spec),
      bytes_(device, std::vector<uint8_t>(
                         spec.tokens * token_stride(spec) * bytes_of(type_of(spec)), kNanByte)) {
  description_.dtype = spec.dtype;
  description_.data = bytes_.data();
  description_.tokens = spec.tokens;
  description_.heads = spec.heads;
  description_.dim = spec.dim;
  if (spec.token_gap != 0) description_.token_stride = token_stride(spec);
  if (spec.head_gap != 0) description_.head_stride = head_stride(spec);
  if (!values) return;
  for (int token = 0; token < spec.tokens; ++token) {
    for (int head = 0; head < spec.heads; ++head) {
      uint8_t* to = row(token, head);
      for (int c = 0; c < spec.dim; ++c)
        store_element(to, type_of(spec), c, values(token, head, c));
    }
  }
  bytes_.push();
}

thrud_tensor Tensor::on_host() {
  bytes_.pull();
  thrud_tensor tensor = description_;
  tensor.data = bytes_.data(Side::kHost);
  return tensor;
}

std::vector<double> Tensor::values() {
  bytes_.pull();
  std::vector<double> all;
  all.reserve(int64_t{spec_.tokens} * spec_.heads * spec_.dim);
  for (int token = 0; token < spec_.tokens; ++token) {
    for (int head = 0; head < spec_.heads; ++head) {
      uint8_t* from = row(token, head);
      for (int c = 0; c < spec_.dim; ++c) all.push_back(load_element(from, type_of(spec_), c));
      std::fill_n(from, spec_.dim * bytes_of(type_of(spec_)), kNanByte);
    }
  }
  if (!std::ranges::all_of(bytes_.host(), [](uint8_t byte) { return byte == kNanByte; })) {
    throw std::runtime_error("a gap between a tensor's rows was written");
  }
  return all;
}

uint8_t* Tensor::row(int token, int head) {
  const int64_t element = token * token_stride(spec_) + head * head_stride(spec_);
  return bytes_.data(Side::kHost) + element * bytes_of(type_of(spec_));
}

}  // namespace thrud_test

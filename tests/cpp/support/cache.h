// A cache on a device, in any of the layouts that engines use.
#pragma once

#include <optional>

#include "support/tensor.h"

namespace thrud_test {

// A packed format always has Thrud's own.
enum class Layout : uint8_t { kOwn, kTokenMajor, kHeadMajor, kInterleaved };

struct Head {
  int key_dim;
  int value_dim;
};

struct CacheSpec {
  thrud_format format = THRUD_FORMAT_BF16;
  int num_pages = 1;
  int page_size = 16;
  int kv_heads = 1;
  int head_dim = 128;
  int v_head_dim = 0;  // 0: head_dim.
  Layout layout = Layout::kOwn;
  int64_t page_gap = 0;                // Unused bytes after each page.
  int64_t row_gap = 0;                 // And after each row, in layouts other than Thrud's own.
  std::optional<uint8_t> fill = 0xFF;  // NaN in every format.

  // Each is left out when empty, or when the format does not take it.
  std::vector<float> k_scale;
  std::vector<float> v_scale;
  std::vector<float> key_offset;
  std::vector<float> key_gain;
  std::vector<float> value_gain;

  [[nodiscard]] bool packed() const { return thrud_format_is_packed(format) != 0; }
  [[nodiscard]] int value_dim() const { return v_head_dim == 0 ? head_dim : v_head_dim; }
  [[nodiscard]] int64_t page_bytes() const;

  // A type of q, k and v that every device takes for this format.
  [[nodiscard]] thrud_dtype dtype() const {
    return format == THRUD_FORMAT_FP16 ? THRUD_DTYPE_FP16 : THRUD_DTYPE_BF16;
  }

  void set_head(Head head);

  // All but the value gain, which takes another path on CUDA.
  void draw_scales(uint64_t seed);

  // Powers of two, as a calibration gives, for half of the seeds.
  void draw_value_gain(uint64_t seed);
};

struct KeysAndValues {
  std::vector<double> k;
  std::vector<double> v;
};

class Cache {
 public:
  Cache(const Device& device, const CacheSpec& spec);

  // Stays at one address, and may be edited.
  [[nodiscard]] thrud_cache* get() { return &description_; }

  // The same cache over `bytes`, a host copy of its memory.
  [[nodiscard]] thrud_cache on_host(uint8_t* bytes);

  [[nodiscard]] TensorSpec rows(int tokens) const;  // Of keys.
  [[nodiscard]] TensorSpec value_rows(int tokens) const;
  [[nodiscard]] thrud_status append(Tensor& k, Tensor& v, const std::vector<int64_t>& slots);

  // Appends `values` as both k and v, and returns them as the cache was given them.
  KeysAndValues append(const TensorValues& values, const std::vector<int64_t>& slots);

  [[nodiscard]] KeysAndValues read(const std::vector<int64_t>& slots,
                                   thrud_dtype dtype = THRUD_DTYPE_FP32);

  Memory memory;
  Array<float> k_scale;
  Array<float> v_scale;
  Array<float> key_offset;
  Array<float> key_gain;
  Array<float> value_gain;

 private:
  [[nodiscard]] thrud_cache describe(uint8_t* bytes, Side side);

  Device device_;
  CacheSpec spec_;
  thrud_cache description_;
};

// 0, 1, ... count - 1.
std::vector<int64_t> first_slots(int count);

}  // namespace thrud_test

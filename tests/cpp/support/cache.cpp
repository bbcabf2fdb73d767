#include "support/cache.h"

#include <numeric>

#include "support/random.h"

namespace thrud_test {
namespace {

bool has_own_layout(const CacheSpec& spec) { return spec.packed() || spec.layout == Layout::kOwn; }

// With the gaps after its rows.
int64_t padded_page_bytes(const CacheSpec& spec) {
  const int64_t gaps = has_own_layout(spec) ? 0 : 2 * spec.page_size * spec.kv_heads;
  return spec.page_bytes() + gaps * spec.row_gap;
}

void lay_out(const CacheSpec& spec, uint8_t* bytes, thrud_cache& cache) {
  const int64_t page = padded_page_bytes(spec);
  if (has_own_layout(spec)) {
    check(thrud_cache_bind(&cache, bytes, spec.page_gap == 0 ? 0 : page + spec.page_gap));
    return;
  }
  const int64_t number_bytes = spec.format == THRUD_FORMAT_FP8 ? 1 : 2;
  const int64_t k_row = number_bytes * spec.head_dim + spec.row_gap;
  const int64_t v_row = number_bytes * spec.value_dim() + spec.row_gap;
  const int rows = spec.page_size * spec.kv_heads;
  cache.k = bytes;
  cache.k_page_stride = cache.v_page_stride = page + spec.page_gap;
  if (spec.layout == Layout::kTokenMajor) {  // [2, pages, tokens, heads, dim]
    const int64_t half_gap = spec.page_gap / 32 * 16;
    cache.k_page_stride = rows * k_row + half_gap;
    cache.v_page_stride = rows * v_row + half_gap;
    cache.k_token_stride = k_row * spec.kv_heads;
    cache.v_token_stride = v_row * spec.kv_heads;
    cache.k_head_stride = k_row;
    cache.v_head_stride = v_row;
    cache.v = bytes + spec.num_pages * cache.k_page_stride;
  } else if (spec.layout == Layout::kHeadMajor) {  // [pages, 2, heads, tokens, dim]
    cache.k_token_stride = k_row;
    cache.v_token_stride = v_row;
    cache.k_head_stride = k_row * spec.page_size;
    cache.v_head_stride = v_row * spec.page_size;
    cache.v = bytes + rows * k_row;
  } else {  // [pages, tokens, heads, 2, dim]
    cache.k_token_stride = cache.v_token_stride = (k_row + v_row) * spec.kv_heads;
    cache.k_head_stride = cache.v_head_stride = k_row + v_row;
    cache.v = bytes + k_row;
  }
}

}  // namespace

int64_t CacheSpec::page_bytes() const {
  const thrud_layer layer{sizeof layer, format, 0, kv_heads, head_dim, v_head_dim, page_size};
  int64_t bytes = 0;
  check(thrud_layer_page_bytes(&layer, &bytes));
  return bytes;
}

void CacheSpec::set_head(Head head) {
  head_dim = head.key_dim;
  v_head_dim = head.value_dim == head.key_dim ? 0 : head.value_dim;
}

void CacheSpec::draw_scales(uint64_t seed) {
  Random random(seed);
  const auto factors = [&](int count) {
    std::vector<float> drawn(count);
    for (float& x : drawn) x = std::exp(random.normal() / 2);
    return drawn;
  };
  k_scale = factors(random.pick({0, 1, kv_heads}));
  v_scale = factors(random.pick({0, 1, kv_heads}));
  key_gain = factors(random.one_in(4) ? 0 : kv_heads * head_dim);
  key_offset.resize(random.one_in(4) ? 0 : kv_heads * head_dim);
  for (float& x : key_offset) x = random.normal();
}

void CacheSpec::draw_value_gain(uint64_t seed) {
  Random random(seed);
  value_gain.resize(static_cast<size_t>(kv_heads) * value_dim());
  for (float& x : value_gain) {
    const float octaves = 0.75F * random.normal();
    x = std::exp2(seed % 2 == 0 ? std::round(octaves) : octaves);
  }
}

Cache::Cache(const Device& device, const CacheSpec& spec)
    : memory(device, spec.num_pages * (padded_page_bytes(spec) + spec.page_gap)),
      k_scale(device, spec.k_scale),
      v_scale(device, spec.v_scale),
      key_offset(device, spec.key_offset),
      key_gain(device, spec.key_gain),
      value_gain(device, spec.value_gain),
      device_(device),
      spec_(spec),
      description_(describe(memory.data(), Side::kDevice)) {
  if (spec.fill) memory.fill(*spec.fill);
}

thrud_cache Cache::on_host(uint8_t* bytes) { return describe(bytes, Side::kHost); }

TensorSpec Cache::rows(int tokens) const {
  return {spec_.dtype(), tokens, spec_.kv_heads, spec_.head_dim};
}

TensorSpec Cache::value_rows(int tokens) const {
  return {spec_.dtype(), tokens, spec_.kv_heads, spec_.value_dim()};
}

thrud_status Cache::append(Tensor& k, Tensor& v, const std::vector<int64_t>& slots) {
  const thrud_context context = device_.context();
  Array<int64_t> on_device(device_, slots);
  const thrud_status status = thrud_append(&context, get(), k.get(), v.get(), on_device.data());
  on_device.pull();  // The slots must outlive the kernel.
  return status;
}

KeysAndValues Cache::append(const TensorValues& values, const std::vector<int64_t>& slots) {
  Tensor k(device_, rows(static_cast<int>(slots.size())), values);
  Tensor v(device_, value_rows(static_cast<int>(slots.size())), values);
  check(append(k, v, slots));
  return {k.values(), v.values()};
}

KeysAndValues Cache::read(const std::vector<int64_t>& slots, thrud_dtype dtype) {
  TensorSpec spec = rows(static_cast<int>(slots.size()));
  spec.dtype = dtype;
  Tensor k(device_, spec);
  spec.dim = spec_.value_dim();
  spec.head_gap = 8;
  Tensor v(device_, spec);
  const thrud_context context = device_.context();
  Array<int64_t> on_device(device_, slots);
  check(thrud_read(&context, get(), on_device.data(), k.get(), v.get()));
  return {k.values(), v.values()};
}

thrud_cache Cache::describe(uint8_t* bytes, Side side) {
  thrud_cache cache = THRUD_INIT(thrud_cache);
  cache.format = spec_.format;
  cache.num_pages = spec_.num_pages;
  cache.page_size = spec_.page_size;
  cache.kv_heads = spec_.kv_heads;
  cache.head_dim = spec_.head_dim;
  cache.v_head_dim = spec_.v_head_dim;
  lay_out(spec_, bytes, cache);
  if (spec_.format == THRUD_FORMAT_FP8) {
    cache.k_scale = k_scale.data(side);
    cache.v_scale = v_scale.data(side);
    cache.k_scale_per_head = spec_.k_scale.size() > 1 ? 1 : 0;
    cache.v_scale_per_head = spec_.v_scale.size() > 1 ? 1 : 0;
  }
  if (spec_.packed()) {
    cache.key_offset = key_offset.data(side);
    cache.key_gain = key_gain.data(side);
    cache.value_gain = value_gain.data(side);
  }
  return cache;
}

std::vector<int64_t> first_slots(int count) {
  std::vector<int64_t> slots(count);
  std::iota(slots.begin(), slots.end(), 0);
  return slots;
}

}  // namespace thrud_test

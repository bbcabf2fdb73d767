#include "support/cache.h"

#include <numeric>

#include "support/random.h"

namespace thrud_test {
namespace {

void lay_out(const CacheSpec& spec, uint8_t* bytes, thrud_cache& cache) {
  const int64_t page = spec.page_bytes();
  if (spec.packed() || spec.layout == Layout::kOwn) {
    check(thrud_cache_bind(&cache, bytes, spec.page_gap == 0 ? 0 : page + spec.page_gap));
    return;
  }
  const int64_t row = page / 2 / spec.page_size / spec.kv_heads;
  cache.k = bytes;
  cache.k_page_stride = page + spec.page_gap;
  if (spec.layout == Layout::kTokenMajor) {  // [2, pages, tokens, heads, dim]
    cache.k_page_stride /= 2;
    cache.k_page_stride -= cache.k_page_stride % 16;
    cache.k_token_stride = row * spec.kv_heads;
    cache.k_head_stride = row;
    cache.v = bytes + spec.num_pages * cache.k_page_stride;
  } else if (spec.layout == Layout::kHeadMajor) {  // [pages, 2, heads, tokens, dim]
    cache.k_token_stride = row;
    cache.k_head_stride = row * spec.page_size;
    cache.v = bytes + page / 2;
  } else {  // [pages, tokens, heads, 2, dim]
    cache.k_token_stride = 2 * row * spec.kv_heads;
    cache.k_head_stride = 2 * row;
    cache.v = bytes + row;
  }
  cache.v_page_stride = cache.k_page_stride;
  cache.v_token_stride = cache.k_token_stride;
  cache.v_head_stride = cache.k_head_stride;
}

}  // namespace

int64_t CacheSpec::page_bytes() const {
  int64_t bytes = 0;
  check(thrud_page_bytes(format, page_size, kv_heads, head_dim, &bytes));
  return bytes;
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

Cache::Cache(const Device& device, const CacheSpec& spec)
    : memory(device, spec.num_pages * (spec.page_bytes() + spec.page_gap)),
      k_scale(device, spec.k_scale),
      v_scale(device, spec.v_scale),
      key_offset(device, spec.key_offset),
      key_gain(device, spec.key_gain),
      device_(device),
      spec_(spec),
      description_(describe(memory.data(), Side::kDevice)) {
  if (spec.fill) memory.fill(*spec.fill);
}

thrud_cache Cache::on_host(uint8_t* bytes) { return describe(bytes, Side::kHost); }

TensorSpec Cache::rows(int tokens) const {
  return {spec_.dtype(), tokens, spec_.kv_heads, spec_.head_dim};
}

thrud_status Cache::append(Tensor& k, Tensor& v, const std::vector<int64_t>& slots) {
  const thrud_context context = device_.context();
  Array<int64_t> on_device(device_, slots);
  const thrud_status status = thrud_append(&context, get(), k.get(), v.get(), on_device.data());
  on_device.pull();  // The slots must outlive the kernel.
  return status;
}

KeysAndValues Cache::read(const std::vector<int64_t>& slots, thrud_dtype dtype) {
  TensorSpec spec = rows(static_cast<int>(slots.size()));
  spec.dtype = dtype;
  Tensor k(device_, spec);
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
  }
  return cache;
}

std::vector<int64_t> first_slots(int count) {
  std::vector<int64_t> slots(count);
  std::iota(slots.begin(), slots.end(), 0);
  return slots;
}

}  // namespace thrud_test

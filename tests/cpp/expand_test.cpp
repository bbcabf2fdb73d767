// thrud_expand gives what thrud_read does, less the key offset.
#include "support/fixture.h"

namespace thrud_test {
namespace {

THRUD_TEST_SUITE(SanitizeExpand, at_every_head(every_target()));

void check_expand(const Target& target, thrud_dtype dtype, bool calibrated) {
  const Device& device = target.device;
  CacheSpec spec = target.cache();
  spec.num_pages = 3;
  spec.kv_heads = 2;
  spec.layout = calibrated ? Layout::kInterleaved : Layout::kOwn;
  spec.row_gap = 16;
  if (calibrated) {
    spec.draw_scales(spec.head_dim);
    spec.draw_value_gain(1);
  }

  // Positions 9 to 19 of request 0 go to rows 1 to 11, and 0 to 2 of request 1 to rows 13 to 15.
  Array<int32_t> page_table(device, {2, 0, 1, -1});
  Array<int32_t> spans(device, {0, 9, 1, 11, 1, 0, 13, 3});
  const std::vector<int64_t> slots = {-1, 41, 42, 43, 44, 45, 46, 47, 0,
                                      1,  2,  3,  -1, 16, 17, 18, -1};
  Cache cache(device, spec);
  cache.append(noise_values(0), slots);

  const auto rows = static_cast<int>(slots.size());
  Tensor k(device, {dtype, rows, spec.kv_heads, spec.head_dim, 0, 8});
  Tensor v(device, {dtype, rows, spec.kv_heads, spec.value_dim(), 16, 0});
  const thrud_expand_args args = {sizeof args, 2, cache.get(), spans.data(), page_table.data(),
                                  0,           2, 2,           k.get(),      v.get()};
  const thrud_context context = device.context();
  check(thrud_expand(&context, &args));

  cache.get()->key_offset = nullptr;
  const KeysAndValues expected = cache.read(slots);
  const double bound = dtype == THRUD_DTYPE_BF16 ? 0x1p-8 : 0x1p-10;
  EXPECT_LT(relative_error(k.values(), expected.k), bound);
  EXPECT_LT(relative_error(v.values(), expected.v), bound);
}

TEST_P(SanitizeExpand, AsStored) { check_expand(GetParam(), GetParam().cache().dtype(), false); }

TEST_P(SanitizeExpand, WithScalesAndGains) {
  check_expand(GetParam(), format() == THRUD_FORMAT_BF16 ? THRUD_DTYPE_BF16 : THRUD_DTYPE_FP16,
               true);
}

}  // namespace
}  // namespace thrud_test

#include "support/fixture.h"

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <span>
#include <string_view>

#include "support/gpu.h"

namespace thrud_test {
namespace {

constexpr Device kDevices[] = {{THRUD_DEVICE_CPU, "portable"},
#ifdef __aarch64__
                               {THRUD_DEVICE_CPU, "neon"},
#else
                               {THRUD_DEVICE_CPU, "avx2"},
                               {THRUD_DEVICE_CPU, "avx512"},
                               {THRUD_DEVICE_CPU, "avx512vbmi"},
#endif
                               {THRUD_DEVICE_CUDA}};

// With plain formats, avx512vbmi runs avx512's code.
bool has_own_kernels(const Device& device, thrud_format format) {
  return device.is_gpu() || std::string_view(device.platform) != "avx512vbmi" ||
         thrud_format_is_packed(format);
}

std::vector<Target> targets_where(const std::function<bool(const Target&)>& wanted) {
  std::vector<Target> targets;
  for (const Device& device : kDevices) {
    for (thrud_format format = 0; format < thrud_format_count(); ++format) {
      if (has_own_kernels(device, format) && wanted({device, format}))
        targets.push_back({device, format});
    }
  }
  return targets;
}

}  // namespace

CacheSpec Target::cache() const {
  CacheSpec spec{.format = format};
  if (head) spec.set_head(*head);
  return spec;
}

std::ostream& operator<<(std::ostream& stream, const Target& target) {
  stream << (target.device.is_gpu() ? "cuda" : target.device.platform) << '_'
         << thrud_format_name(target.format);
  return target.head ? stream << '_' << *target.head : stream;
}

std::vector<Target> every_target() {
  return targets_where([](const Target&) { return true; });
}

std::vector<Target> gpu_targets() {
  return targets_where([](const Target& target) { return target.device.is_gpu(); });
}

std::vector<Target> packed_targets() {
  return targets_where([](const Target& target) { return thrud_format_is_packed(target.format); });
}

std::vector<Target> targets_for(thrud_format format) {
  return targets_where([format](const Target& target) { return target.format == format; });
}

std::vector<Target> and_other_heads(const std::vector<Target>& targets) {
  std::vector<Target> all = targets;
  size_t turn = 0;
  for (const Target& target : targets) {
    const auto add = [&](Head head) { all.push_back({target.device, target.format, head}); };
    if (target.device.is_gpu()) {
      std::ranges::for_each(kGeneralHeads, add);
      if (thrud_format_is_packed(target.format) != 0) add(kLeanOnlyIfPacked);
    } else if (const std::string_view set = target.device.platform;
               set != "portable" && set != "avx512") {
      add(kGeneralHeads[turn++ % std::size(kGeneralHeads)]);
    }
  }
  return all;
}

std::vector<Target> at_every_head(const std::vector<Target>& targets) {
  std::vector<Target> all;
  for (const Target& target : targets) {
    for (const Head head : kStoredHeads) all.push_back({target.device, target.format, head});
    for (const Head head : kFilledHeads) all.push_back({target.device, target.format, head});
  }
  return all;
}

void TargetTest::SetUp() {
  if (device().is_gpu() && !gpu::present()) GTEST_SKIP();
  const thrud_context context = device().context();
  const thrud_status status = thrud_check_context(&context);
  if (!device().is_gpu() && status == THRUD_UNSUPPORTED) GTEST_SKIP() << thrud_last_error();
  ASSERT_EQ(status, THRUD_OK) << thrud_last_error();
  const std::optional<Head> head = GetParam().head;
  if (head && !serves(device(), format(), *head)) GTEST_SKIP() << thrud_last_error();
}

Case TargetTest::with_requests(std::vector<Request> requests) {
  Case call;
  call.cache = GetParam().cache();
  call.requests = std::move(requests);
  return call;
}

std::vector<Head> TargetTest::heads() {
  if (const std::optional<Head> own = GetParam().head) return {*own};
  return {{64, 64}, {128, 128}, {256, 256}};
}

testing::AssertionResult TargetTest::tokens_equal(const Result& result,
                                                  const std::vector<double>& values) {
  const bool four_bit = format() == THRUD_FORMAT_K6V4 || format() == THRUD_FORMAT_INT4;
  const size_t each = result.out.size() / values.size();
  const size_t dim = result.lse.empty() ? each : result.out.size() / result.lse.size();
  for (size_t first = 0; first < result.out.size(); first += dim) {
    const auto row = std::span(result.out).subspan(first, dim);
    const double expected = values.at(first / each);
    const double mean = std::accumulate(row.begin(), row.end(), 0.0) / static_cast<double>(dim);

    // In a filled row, many rotated channels of a constant are exactly 0, which no 4-bit code is.
    // Their errors add up in one channel, so such a row is checked as a whole.
    const bool near_as_whole =
        four_bit && GetParam().head &&
        relative_error({row.begin(), row.end()}, std::vector(dim, expected)) <= 0.2;
    const auto is_near = [&](double x, double tolerance) {
      return std::abs(x - expected) <= tolerance * std::abs(expected);
    };
    for (size_t c = 0; c < dim; ++c) {
      if (is_near(mean, 0.01) && (near_as_whole || is_near(row[c], four_bit ? 0.4 : 0.01)))
        continue;
      return testing::AssertionFailure()
             << "token " << first / each << " element " << first % each + c << " is " << row[c]
             << " and its row's mean " << mean << ", not " << expected;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult refused(thrud_status status, const std::string& words) {
  if (status == THRUD_OK) return testing::AssertionFailure() << "the call succeeded";
  return testing::IsSubstring("words", "thrud_last_error()", words, thrud_last_error());
}

int draws(int count) {
  const char* percent = std::getenv("THRUD_TEST_PERCENT");
  if (percent == nullptr) return count;
  return static_cast<int>(std::clamp<int64_t>(count * std::stoll(percent) / 100, 1, INT_MAX));
}

}  // namespace thrud_test

#include "support/fixture.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <span>

#include "support/gpu.h"

namespace thrud_test {
namespace {

constexpr Device kDevices[] = {{THRUD_DEVICE_CPU, "portable"},
#ifdef __aarch64__
                               {THRUD_DEVICE_CPU, "neon"},
#else
                               {THRUD_DEVICE_CPU, "avx2"},
                               {THRUD_DEVICE_CPU, "avx512"},
#endif
                               {THRUD_DEVICE_CUDA}};

std::vector<Target> targets_where(const std::function<bool(const Target&)>& wanted) {
  std::vector<Target> targets;
  for (const Device& device : kDevices) {
    for (thrud_format format = 0; format < thrud_format_count(); ++format) {
      if (wanted({device, format})) targets.push_back({device, format});
    }
  }
  return targets;
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Target& target) {
  return stream << (target.device.is_gpu() ? "cuda" : target.device.platform) << '_'
                << thrud_format_name(target.format);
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

void TargetTest::SetUp() {
  if (device().is_gpu() && !gpu::present()) GTEST_SKIP();
  const thrud_context context = device().context();
  const thrud_status status = thrud_check_context(&context);
  if (!device().is_gpu() && status == THRUD_UNSUPPORTED) GTEST_SKIP() << thrud_last_error();
  ASSERT_EQ(status, THRUD_OK) << thrud_last_error();
}

Case TargetTest::with_requests(std::vector<Request> requests) {
  Case call;
  call.cache.format = format();
  call.requests = std::move(requests);
  return call;
}

std::vector<Head> TargetTest::served(std::span<const Head> heads) {
  std::vector<Head> kept(heads.begin(), heads.end());
  std::erase_if(kept, [](Head head) { return !serves(device(), format(), head); });
  return kept;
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
    const auto is_near = [&](double x, double tolerance) {
      return std::abs(x - expected) <= tolerance * std::abs(expected);
    };
    for (size_t c = 0; c < dim; ++c) {
      if (is_near(mean, 0.01) && is_near(row[c], four_bit ? 0.4 : 0.01)) continue;
      return testing::AssertionFailure()
             << "token " << first / each << " element " << first % each + c << " is " << row[c]
             << " and its row's mean " << mean << ", not " << expected;
    }
  }
  return testing::AssertionSuccess();
}

int draws(int count) {
  const char* percent = std::getenv("THRUD_TEST_PERCENT");
  return percent == nullptr ? count : std::max(count * std::stoi(percent) / 100, 1);
}

}  // namespace thrud_test

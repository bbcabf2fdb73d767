// Fixtures that run a test on each device and format. Tests are named like Masks.Trees/cuda_fp6,
// or Masks.Trees/cuda_fp6_d192x128 for a target with a head of its own.
#pragma once

#include <gtest/gtest.h>

#include "support/compare.h"
#include "support/heads.h"

namespace thrud_test {

struct Target {
  Device device;
  thrud_format format;
  std::optional<Head> head;  // Default: d128.

  // One page of 16 tokens, for one KV head.
  [[nodiscard]] CacheSpec cache() const;
};

std::ostream& operator<<(std::ostream& stream, const Target& target);

std::vector<Target> every_target();
std::vector<Target> gpu_targets();
std::vector<Target> packed_targets();
std::vector<Target> targets_for(thrud_format format);

// A GPU gets all of kGeneralHeads, and kLeanOnlyIfPacked. To keep the tests quick, the CPU's
// targets take one general head each in turn, and only in some instruction sets: random calls and
// at_every_head() reach the others.
std::vector<Target> and_other_heads(const std::vector<Target>& targets);

// Each target with each of kStoredHeads and kFilledHeads.
std::vector<Target> at_every_head(const std::vector<Target>& targets);

// With heads 8/1, these reach a narrow tile, a wide one, and the long-chunk kernel with a context
// that is cut and one that is whole.
struct Route {
  int tokens;
  int workers;
};
inline constexpr Route kRoutes[] = {{1, 1}, {6, 1}, {13, 3}, {20, 1}};

// Skips the test if this machine lacks the device.
class TargetTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;

  static const Device& device() { return GetParam().device; }
  static thrud_format format() { return GetParam().format; }

  // Heads 8/1 and shuffled pages of 16.
  static Case with_requests(std::vector<Request> requests);
  static Result run(const Case& call) { return Scene(device(), call).run(); }

  // The target's own head, or else the three that CUDA's lean kernels serve in every format.
  static std::vector<Head> heads();

  // Whether every head and channel of token t's output is values[t], to within 1%. Four bits cannot
  // hold a constant row but do keep its mean, so there that is checked, and channels only roughly.
  static testing::AssertionResult tokens_equal(const Result& result,
                                               const std::vector<double>& values);
};

// Whether a call failed, with these words in its error.
testing::AssertionResult refused(thrud_status status, const std::string& words);

// `count` scaled by THRUD_TEST_PERCENT: how many random cases to draw.
int draws(int count);

}  // namespace thrud_test

// NOLINTBEGIN(bugprone-macro-parentheses): a class name cannot have them.
#define THRUD_TEST_SUITE(name, targets) \
  class name : public TargetTest {};    \
  INSTANTIATE_TEST_SUITE_P(, name, testing::ValuesIn(targets), testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)

// Comparisons whose failures print the case and the rows that are wrong.
#pragma once

#include <gtest/gtest.h>

#include "support/scene.h"

namespace thrud_test {

// Relative L2 errors. One bad row would hide in the whole call's error, so each has a bound too.
struct Tolerance {
  double whole = 0.005;
  double row = 0.01;
};

inline constexpr Tolerance kStructured = {0.01, 0.01};

testing::AssertionResult is_close(const Scene& scene, const Result& got, const Result& expected,
                                  Tolerance tolerance = {});
testing::AssertionResult matches_reference(Scene& scene, Tolerance tolerance = {});
testing::AssertionResult matches_reference(const Device& device, const Case& call,
                                           Tolerance tolerance = {});

testing::AssertionResult same_bits(const Result& a, const Result& b);

Result tokens_of(const Case& call, const Result& result, int first, int count);
Result request_of(const Case& call, const Result& result, int request);

double relative_error(const std::vector<double>& got, const std::vector<double>& expected);
bool all_nan(const std::vector<double>& values);

}  // namespace thrud_test

#include "support/compare.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>
#include <sstream>

namespace thrud_test {
namespace {

using Numbers = std::span<const double>;

double error_of(Numbers got, Numbers expected) {
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += (got[i] - expected[i]) * (got[i] - expected[i]);
    norm += expected[i] * expected[i];
  }
  return error == 0 ? 0 : std::sqrt(error / norm);
}

bool lse_is_close(double got, double expected) {
  if (std::isinf(expected)) return got == expected;
  return std::abs(got - expected) <= 0.02 + 0.002 * std::abs(expected);
}

std::string describe(const Device& device, const Case& call) {
  std::ostringstream text;
  text << "\n  " << (device.platform == nullptr ? "default platform" : device.platform)
       << ", workers " << device.workers << ": " << call << '\n';
  return text.str();
}

// "request 2 token 0 head 5".
std::string name_of_row(const Case& call, int row) {
  int token = row / call.q_heads - call.rows_before;
  const std::string head = " head " + std::to_string(row % call.q_heads);
  for (int r = 0; token >= 0 && r < std::ssize(call.requests); ++r) {
    if (token < call.requests[r].tokens) {
      return "request " + std::to_string(r) + " token " + std::to_string(token) + head;
    }
    token -= call.requests[r].tokens;
  }
  return "unowned token " + std::to_string(row / call.q_heads) + head;
}

// "3-7 12 16-31".
std::string runs_of(const std::vector<int>& numbers) {
  std::string text;
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (text.size() > 150) return text + " ...";
    const int first = numbers[i];
    while (i + 1 < numbers.size() && numbers[i + 1] == numbers[i] + 1) ++i;
    text += ' ' + std::to_string(first);
    if (numbers[i] != first) text += '-' + std::to_string(numbers[i]);
  }
  return text;
}

void print_row(std::ostream& text, Numbers got, Numbers expected) {
  const double largest = std::abs(std::ranges::max(expected, {}, [](double x) { return x * x; }));
  std::vector<int> wrong;
  for (int c = 0; c < std::ssize(got); ++c) {
    if (!(std::abs(got[c] - expected[c]) <= 0.01 * largest)) wrong.push_back(c);
  }
  text << "error " << error_of(got, expected);
  if (wrong.empty()) return;
  text << ", channels" << runs_of(wrong) << " (the first is " << got[wrong[0]] << ", not "
       << expected[wrong[0]] << ')';
}

}  // namespace

testing::AssertionResult is_close(const Scene& scene, const Result& got, const Result& expected,
                                  Tolerance tolerance) {
  const size_t dim = scene.call.cache.value_dim();
  std::vector<int> wrong;
  std::ostringstream details;
  for (int row = 0; row < std::ssize(expected.lse); ++row) {
    const Numbers got_row = Numbers(got.out).subspan(row * dim, dim);
    const Numbers expected_row = Numbers(expected.out).subspan(row * dim, dim);
    if (error_of(got_row, expected_row) <= tolerance.row &&
        lse_is_close(got.lse[row], expected.lse[row])) {
      continue;
    }
    wrong.push_back(row);
    if (wrong.size() > 3) continue;
    details << "  " << name_of_row(scene.call, row) << ": LSE " << got.lse[row] << " for "
            << expected.lse[row] << ", ";
    print_row(details, got_row, expected_row);
    details << '\n';
  }
  const double whole = error_of(got.out, expected.out);
  if (wrong.empty() && whole <= tolerance.whole) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << describe(scene.device, scene.call) << "  error " << whole << "; " << wrong.size()
         << " of " << expected.lse.size()
         << " rows (token x q_heads + head) are wrong:" << runs_of(wrong) << '\n'
         << details.str();
}

testing::AssertionResult matches_reference(Scene& scene, Tolerance tolerance) {
  const Result got = scene.run();  // First, because it may append.
  return is_close(scene, got, scene.reference(), tolerance);
}

testing::AssertionResult matches_reference(const Device& device, const Case& call,
                                           Tolerance tolerance) {
  try {
    Scene scene(device, call);
    return matches_reference(scene, tolerance);
  } catch (const std::exception& error) {
    return testing::AssertionFailure() << describe(device, call) << "  " << error.what();
  }
}

testing::AssertionResult same_bits(const Result& a, const Result& b) {
  if (a.out.size() != b.out.size() || a.lse.empty()) {
    return testing::AssertionFailure() << "sizes " << a.out.size() << " and " << b.out.size();
  }
  const auto same = [](double x, double y) {
    return !std::isnan(x) && std::bit_cast<uint64_t>(x) == std::bit_cast<uint64_t>(y);
  };
  const size_t dim = a.out.size() / a.lse.size();
  std::vector<int> wrong;
  for (int row = 0; row < std::ssize(a.lse); ++row) {
    if (!same(a.lse[row], b.lse[row]) ||
        !std::ranges::equal(Numbers(a.out).subspan(row * dim, dim),
                            Numbers(b.out).subspan(row * dim, dim), same)) {
      wrong.push_back(row);
    }
  }
  if (wrong.empty()) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "of " << a.lse.size() << " rows, these differ or are NaN:" << runs_of(wrong)
         << "; error " << error_of(a.out, b.out);
}

Result tokens_of(const Case& call, const Result& result, int first, int count) {
  const auto part = [&](const std::vector<double>& all, int64_t each) {
    return std::vector<double>(all.begin() + first * each, all.begin() + (first + count) * each);
  };
  return {part(result.out, int64_t{call.q_heads} * call.cache.value_dim()),
          part(result.lse, call.q_heads)};
}

Result request_of(const Case& call, const Result& result, int request) {
  return tokens_of(call, result, call.first_row(request), call.requests[request].tokens);
}

double relative_error(const std::vector<double>& got, const std::vector<double>& expected) {
  return got.size() == expected.size() ? error_of(got, expected) : INFINITY;
}

bool all_nan(const std::vector<double>& values) {
  return !values.empty() && std::ranges::all_of(values, [](double x) { return std::isnan(x); });
}

}  // namespace thrud_test

// The library's environment variables.
#pragma once

#include <string_view>

#include "core/error.h"

namespace thrud::api {

inline constexpr const char* kDependentLaunchVariable = "THRUD_DEPENDENT_LAUNCH";

// `value` is the variable's, or null if it is not set.
inline bool allows_dependent_launch(const char* value) {
  const std::string_view text = value == nullptr ? "" : value;
  require(text.empty() || text == "0" || text == "1", kDependentLaunchVariable, " is \"", text,
          "\", but must be 0 or 1");
  return text != "0";
}

}  // namespace thrud::api

// Each file here is a page as Thrud first wrote it, which every later release must read: 16 tokens,
// one head and no calibration. With i = dim x t + c, token t and channel c were given
// k = sin(i^2) (t + 1) and v = cos(i^2) / (t + 1).
#pragma once

#include <string_view>

namespace thrud_test {

// The bytes of NAME.page in hex, or none if there is no such file.
std::string_view golden_hex(std::string_view name);

}  // namespace thrud_test

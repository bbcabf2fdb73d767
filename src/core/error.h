// How host code fails. The C interface turns this into a status and a message.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>

namespace thrud {

enum class Fault : int32_t { kInvalid = 1, kUnsupported, kWorkspace, kDevice, kInternal };

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  [[nodiscard]] Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

// By value, so that strings of every length share one instance.
// NOLINTBEGIN(performance-unnecessary-value-param)
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Fault fault, Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(fault, message.str());
}

template <class... Parts>
void require(bool holds, Parts... parts) {
  if (!holds) fail(Fault::kInvalid, parts...);
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace thrud

#include "support/heads.h"

#include <algorithm>
#include <ostream>
#include <string_view>

namespace thrud_test {

bool serves(const Device& device, thrud_format format, Head head) {
  if (format > THRUD_FORMAT_FP16 || std::max(head.key_dim, head.value_dim) < 512) return true;
  const thrud_context context = device.context();
  const thrud_attention_shape shape{sizeof shape, format, 1, 1, 512, 1, 1};
  int64_t bytes = 0;
  return thrud_attention_workspace_size(&context, &shape, &bytes) == THRUD_OK ||
         std::string_view(thrud_last_error()).find("too little shared memory") ==
             std::string_view::npos;
}

std::ostream& operator<<(std::ostream& stream, Head head) {
  stream << 'd' << head.key_dim;
  return head.value_dim == head.key_dim ? stream : stream << 'x' << head.value_dim;
}

}  // namespace thrud_test

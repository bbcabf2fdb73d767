// Only compiled, with warnings as errors: the header as a C++ program uses it.
#include <thrud/thrud.h>

namespace {

constexpr thrud_context kContext = THRUD_INIT(thrud_context);
static_assert(kContext.struct_size == sizeof kContext, "the size is set");
static_assert(kContext.threads == 0 && kContext.workspace == nullptr, "the rest is zero");

struct Layer {
  thrud_cache cache = THRUD_INIT(thrud_cache);
  thrud_tensor tensors[2] = {THRUD_INIT(thrud_tensor), THRUD_INIT(thrud_tensor)};
};
static_assert(Layer{}.tensors[1].struct_size == sizeof(thrud_tensor), "it works inside a list");

}  // namespace

int main() {
  thrud_attention_args args THRUD_INIT(thrud_attention_args);
  args = THRUD_INIT(thrud_attention_args);
  return thrud_attention(&kContext, &args);
}

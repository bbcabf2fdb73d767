// From the caller's structs to checked problems. Each failure names the argument and its limit.
#pragma once

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/problem.h"
#include "thrud/thrud.h"

namespace thrud::api {

// Copies a struct from any version of the header: missing fields are zero, and extra ones must be.
template <class Struct>
Struct read_struct(const Struct* source, const char* name) {
  constexpr uint32_t kLargest = 4096;
  require(source != nullptr, name, " is null");
  const uint32_t size = source->struct_size;
  require(size >= 8 && size <= kLargest && size % 8 == 0, name, ".struct_size is ", size,
          "; set it to the struct's size (", sizeof(Struct), " in this version)");
  Struct copy{};
  const size_t known = std::min<size_t>(size, sizeof copy);
  std::memcpy(&copy, source, known);
  const auto* bytes = reinterpret_cast<const uint8_t*>(source);
  bool understood =
      std::all_of(bytes + known, bytes + size, [](uint8_t byte) { return byte == 0; });
  if constexpr (requires { copy.reserved; }) understood = understood && copy.reserved == 0;
  if (!understood) {
    fail(Fault::kUnsupported, name, " sets a reserved field or one that Thrud ", THRUD_VERSION,
         " does not know");
  }
  return copy;
}

// Null passes: whether a pointer is optional is the caller's question.
void check_alignment(const void* pointer, size_t alignment, const char* name);

// An array that must be there unless it is empty.
template <class T>
T* checked_array(T* pointer, bool needed, const char* name) {
  require(pointer != nullptr || !needed, name, " is null");
  check_alignment(pointer, alignof(T), name);
  return pointer;
}

const char* dtype_name(Dtype dtype);
Format checked_format(thrud_format format);

// A v_head_dim of 0 is head_dim.
HeadShape checked_head(int kv_heads, int head_dim, int64_t v_head_dim);

void check_group(int q_heads, int kv_heads);
int64_t page_bytes(Format format, int page_size, int kv_heads, HeadShape head);

Tensor checked_tensor(const thrud_tensor* tensor, const char* name);
void check_shape(const Tensor& tensor, const char* name, int tokens, int heads, int dim);

void bind_cache(thrud_cache* cache, void* data, int64_t page_stride);
Cache checked_cache(const thrud_cache* cache);

SlotProblem checked_slot_problem(const Cache& cache, const thrud_tensor* k, const thrud_tensor* v,
                                 const int64_t* slots);

// Leaves `out` and `lse` to add_checked_outputs(), since the reference has its own.
AttentionProblem checked_attention(const thrud_attention_args& args);
SlotProblem checked_new_tokens(const thrud_attention_args& args, const AttentionProblem& problem);
void add_checked_outputs(const thrud_attention_args& args, AttentionProblem& problem);

AttentionShape checked_attention_shape(const thrud_attention_shape* shape);

MergeProblem checked_merge(const thrud_merge_args* args);

}  // namespace thrud::api

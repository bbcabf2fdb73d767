// The one list of the formats and head shapes that Thrud serves. The argument checks, the C query,
// the launches and src/cuda/CMakeLists.txt all read it.
#pragma once

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/error.h"
#include "core/formats.h"

namespace thrud {

struct HeadShape {
  int key_dim;
  int value_dim;
  int rotation_block;  // Packed keys are rotated this many channels at a time.
};

inline constexpr HeadShape kHead64{64, 64, 64};
inline constexpr HeadShape kHead128{128, 128, 128};
inline constexpr HeadShape kHead256{256, 256, 256};

struct Instance {
  Format format;
  HeadShape head;
};

// Each entry is a CUDA file to compile. A format's head shapes are in rising order.
// clang-format off
inline constexpr Instance kInstances[] = {
    {Format::kBf16, kHead64}, {Format::kBf16, kHead128}, {Format::kBf16, kHead256},
    {Format::kFp16, kHead64}, {Format::kFp16, kHead128}, {Format::kFp16, kHead256},
    {Format::kFp8,  kHead64}, {Format::kFp8,  kHead128}, {Format::kFp8,  kHead256},
    {Format::kFp6,  kHead64}, {Format::kFp6,  kHead128}, {Format::kFp6,  kHead256},
    {Format::kK6v4, kHead64}, {Format::kK6v4, kHead128}, {Format::kK6v4, kHead256},
    {Format::kInt4, kHead64}, {Format::kInt4, kHead128}, {Format::kInt4, kHead256},
};
// clang-format on

constexpr bool every_head(bool (*holds)(const HeadShape&)) {
  return std::ranges::all_of(kInstances, holds, &Instance::head);
}

static_assert(every_head([](const HeadShape& head) { return head.value_dim == head.key_dim; }),
              "caches and kernels have one head_dim for keys and values");
static_assert(every_head([](const HeadShape& head) { return head.key_dim % 64 == 0; }),
              "codecs take 64 channels at a time");
static_assert(every_head([](const HeadShape& head) { return head.key_dim <= kMaxHeadDim; }),
              "rows on the stack and the rotation's signs end at kMaxHeadDim");
static_assert(every_head([](const HeadShape& head) {
                return head.rotation_block == head.key_dim &&
                       (head.key_dim & (head.key_dim - 1)) == 0;
              }),
              "the rotation is one Hadamard transform of the whole row");

// Calls body.operator()<kFormat, kDim>() for the entry with this format and key_dim.
template <size_t kIndex = 0, class Body>
void with_instance(Format format, int head_dim, const Body& body) {
  constexpr Instance kEntry = kInstances[kIndex];
  if (format == kEntry.format && head_dim == kEntry.head.key_dim) {
    body.template operator()<kEntry.format, kEntry.head.key_dim>();
  } else if constexpr (kIndex + 1 < std::size(kInstances)) {
    with_instance<kIndex + 1>(format, head_dim, body);
  } else {
    fail(Fault::kInternal, "no kernel for ", format_info(format).name, " at head_dim ", head_dim);
  }
}

}  // namespace thrud

// The shapes of heads that Thrud serves, and the widths at which packed formats store them.
#pragma once

#include <string>

#include "core/portable.h"

namespace thrud {

enum class Part : int32_t { kKey, kValue };

struct HeadShape {
  int32_t key_dim;
  int32_t value_dim;

  [[nodiscard]] THRUD_SHARED constexpr int dim(Part part) const {
    return part == Part::kKey ? key_dim : value_dim;
  }

  [[nodiscard]] THRUD_SHARED constexpr bool holds(const HeadShape& other) const {
    return key_dim >= other.key_dim && value_dim >= other.value_dim;
  }

  constexpr bool operator==(const HeadShape&) const = default;
};

inline constexpr int kMaxHeadDim = 512;

constexpr bool is_head_dim(int dim) {
  return dim == kMaxHeadDim || (dim >= 32 && dim <= 256 && dim % 16 == 0);
}

// "d128", or "d192/128".
inline std::string head_name(HeadShape head) {
  std::string name = 'd' + std::to_string(head.key_dim);
  if (head.value_dim != head.key_dim) name += '/' + std::to_string(head.value_dim);
  return name;
}

inline constexpr HeadShape kHead64{64, 64};
inline constexpr HeadShape kHead96{96, 96};
inline constexpr HeadShape kHead128{128, 128};
inline constexpr HeadShape kHead192x128{192, 128};
inline constexpr HeadShape kHead192{192, 192};
inline constexpr HeadShape kHead256{256, 256};
inline constexpr HeadShape kHead512{512, 512};

// Part of every packed format's bytes, so no entry can ever be added or removed.
inline constexpr HeadShape kPackedShapes[] = {kHead64,  kHead96,  kHead128, kHead192x128,
                                              kHead192, kHead256, kHead512};

// A packed cache fills a head's rows with zeros, up to the first of those shapes that holds it.
constexpr HeadShape packed_shape(HeadShape head) {
  for (const HeadShape& shape : kPackedShapes) {
    if (shape.holds(head)) return shape;
  }
  return {};
}

}  // namespace thrud

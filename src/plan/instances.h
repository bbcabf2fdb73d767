// The one list of compiled CUDA kernels. The planner, the launches and src/cuda/CMakeLists.txt all
// read it.
//
// A lean instance serves its own head shape, without the rare masks. A general one also has those,
// and serves narrower heads by filling them with zeros. To keep the build short, only *complete*
// instances have every row tile, a chunk kernel, and their own append and expand.
#pragma once

#include <algorithm>
#include <span>

#include "core/problem.h"

namespace thrud {

enum class Kind : int32_t { kLean, kGeneral };

// Lanes and warps share out a row as if it were this wide: 128 for 96, and 256 for 192.
THRUD_SHARED constexpr int power_of_two_width(int dim) { return dim % 3 == 0 ? dim / 3 * 4 : dim; }

struct Instance {
  Format format;
  HeadShape head;
  Kind kind;

  [[nodiscard]] THRUD_SHARED constexpr bool general() const { return kind == Kind::kGeneral; }

  [[nodiscard]] THRUD_SHARED constexpr bool complete() const {
    return !general() && head.key_dim == power_of_two_width(head.key_dim);
  }

  // The channels of a result, which four warps share equally.
  [[nodiscard]] THRUD_SHARED constexpr int output_dim() const {
    return power_of_two_width(head.value_dim);
  }

  constexpr bool operator==(const Instance&) const = default;
};

inline constexpr HeadShape kLeanShapes[] = {kHead64, kHead128, kHead256};

// A packed tile of 96 is so small that the general kernel's instructions limit its speed.
inline constexpr HeadShape kPackedLeanShapes[] = {kHead64, kHead96, kHead128, kHead256};

// Those of general instances for plain formats. Packed formats have one for each of kPackedShapes.
inline constexpr HeadShape kPlainShapes[] = {kHead64, kHead128, kHead256, kHead512};

constexpr std::span<const HeadShape> shapes_of(Format format, Kind kind) {
  using Shapes = std::span<const HeadShape>;
  const bool packed = format_info(format).packed;
  if (kind == Kind::kLean) return packed ? Shapes(kPackedLeanShapes) : kLeanShapes;
  return packed ? Shapes(kPackedShapes) : kPlainShapes;
}

constexpr bool has_lean_instance(Format format, HeadShape head) {
  return std::ranges::count(shapes_of(format, Kind::kLean), head) > 0;
}

// The instance that serves a head. It is lean if it can be, unless `general` is set.
constexpr Instance instance_for(Format format, HeadShape head, bool general) {
  const Kind kind = general || !has_lean_instance(format, head) ? Kind::kGeneral : Kind::kLean;
  const auto holds = [&](const HeadShape& shape) { return shape.holds(head); };
  return {format, *std::ranges::find_if(shapes_of(format, kind), holds), kind};
}

// For append and expand, whose general kernels are also those that know of a value gain.
constexpr Instance instance_for(const Cache& cache) {
  const Instance lean = instance_for(cache.format, cache.head, false);
  return instance_for(cache.format, cache.head, !lean.complete() || cache.value_gain != nullptr);
}

constexpr Instance instance_for(const AttentionShape& shape) {
  return instance_for(shape.format, shape.head, shape.rare_masks);
}

}  // namespace thrud

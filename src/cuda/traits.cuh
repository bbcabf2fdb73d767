// An instance (plan/instances.h) as a type, for templates.
#pragma once

#include <utility>

#include "plan/instances.h"

namespace thrud::cuda {

template <Format kFormatOf, int kKeys, int kValues = kKeys, Kind kKind = Kind::kLean>
struct Traits {
  static constexpr Instance kInstance{kFormatOf, {kKeys, kValues}, kKind};
  static constexpr Format kFormat = kFormatOf;
  static constexpr int kKeyDim = kKeys;
  static constexpr int kValueDim = kValues;
  static constexpr int kOutputDim = kInstance.output_dim();
  static constexpr bool kGeneral = kInstance.general();
  static constexpr bool kComplete = kInstance.complete();  // If so, a row fills all its lanes.
};

template <Format kFormat, Kind kKind, size_t kIndex>
struct TraitsAt {
  static constexpr HeadShape kHead = shapes_of(kFormat, kKind)[kIndex];
  using Type = Traits<kFormat, kHead.key_dim, kHead.value_dim, kKind>;
};

// Calls body(traits) for each instance of a format and kind.
template <Format kFormat, Kind kKind, class Body>
void for_each_shape(const Body& body) {
  [&]<size_t... kIndices>(std::index_sequence<kIndices...>) {
    (body(typename TraitsAt<kFormat, kKind, kIndices>::Type{}), ...);
  }(std::make_index_sequence<shapes_of(kFormat, kKind).size()>{});
}

// Calls body(traits) for `instance`, which is of kind kKind, and complete if it is lean.
template <Kind kKind, int kFormatId = 0, class Body>
void with_traits(const Instance& instance, const Body& body) {
  if constexpr (kFormatId < kFormatCount) {
    for_each_shape<static_cast<Format>(kFormatId), kKind>([&]<class T>(T traits) {
      if constexpr (T::kGeneral || T::kComplete) {
        if (T::kInstance == instance) body(traits);
      }
    });
    with_traits<kKind, kFormatId + 1>(instance, body);
  }
}

// The same for an instance of either kind.
template <class Body>
void with_any_traits(const Instance& instance, const Body& body) {
  with_traits<Kind::kLean>(instance, body);
  with_traits<Kind::kGeneral>(instance, body);
}

}  // namespace thrud::cuda

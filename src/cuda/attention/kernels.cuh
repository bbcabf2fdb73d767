// The attention kernels of one format and head dim, which are compiled in a file of their own.
#pragma once

#include "cuda/attention/tile/partials.cuh"
#include "cuda/cuda.h"

namespace thrud::cuda {

// Tries the row tiles from kIndex on.
template <Format kFormat, int kDim, size_t kIndex = 0>
void launch_tiles(const AttentionProblem& problem, const TileLaunch& tile, const Partials& partials,
                  const Queue& queue);

template <Format kFormat, int kDim>
void launch_chunks(const AttentionProblem& problem, int min_rows, const Queue& queue);

struct Kernels {
  Format format;
  int head_dim;
  decltype(&launch_tiles<Format::kBf16, 64>) tiles;
  decltype(&launch_chunks<Format::kBf16, 64>) chunks;

  template <Format kFormat, int kDim>
  static constexpr Kernels of() {
    return {kFormat, kDim, launch_tiles<kFormat, kDim>, launch_chunks<kFormat, kDim>};
  }
};

}  // namespace thrud::cuda

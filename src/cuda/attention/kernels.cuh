// The attention kernels of an instance. They are compiled in files of their own, which CMake makes
// from lean.cu.in, general.cu.in and chunks.cu.in.
#pragma once

#include <vector>

#include "cuda/attention/common/partials.cuh"
#include "cuda/cuda.h"

namespace thrud::cuda {

struct Kernels {
  using Launcher = void(const AttentionProblem&, const TileLaunch&, const Partials&, const Queue&);

  Instance instance;
  Launcher* tiles;
  Launcher* chunks;  // Null unless the instance is complete.
};

template <Format kFormat>
void add_lean_kernels(std::vector<Kernels>& built);

template <Format kFormat>
void add_general_kernels(std::vector<Kernels>& built);

// To the lean instances that are there already.
void add_chunk_kernels(std::vector<Kernels>& built);

}  // namespace thrud::cuda

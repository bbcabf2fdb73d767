// The attention kernels of an instance. They are compiled in files of their own, which CMake makes
// from lean.cu.in and general.cu.in.
#pragma once

#include <vector>

#include "cuda/attention/tile/partials.cuh"
#include "cuda/cuda.h"

namespace thrud::cuda {

struct Kernels {
  Instance instance;
  void (*tiles)(const AttentionProblem&, const TileLaunch&, const Partials&, const Queue&);
  void (*chunks)(const AttentionProblem&, int min_rows, const Queue&);  // Null if general.
};

template <Format kFormat>
void add_lean_kernels(std::vector<Kernels>& built);

template <Format kFormat>
void add_general_kernels(std::vector<Kernels>& built);

}  // namespace thrud::cuda

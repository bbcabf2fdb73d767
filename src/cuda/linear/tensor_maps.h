// How TMA finds the tiles of a quantised product.
#pragma once

#include <cuda.h>

#include "cuda/linear/job.h"

namespace thrud::cuda::projection {

struct TensorMaps {
  CUtensorMap weight;  // A box is one panel.
  CUtensorMap x;       // A box is a stage's panels.
  CUtensorMap scales;  // Plain NVFP4 only.
};

TensorMaps tensor_maps(const Job& job, const LinearInstance& instance);

}  // namespace thrud::cuda::projection

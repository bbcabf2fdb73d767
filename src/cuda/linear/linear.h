// The CUDA linear kernels, for callers that include no CUDA header. Failures throw Error.
#pragma once

#include "core/linear_tiles.h"
#include "cuda/cuda.h"

namespace thrud::cuda {

// Asks the driver once for each device.
const LinearFeatures& linear_features(int device);

void linear(const LinearProblem& problem, const LinearLaunch& plan, const Queue& queue);

// `flags` is kChainFlagBytes of workspace.
void linear_overlapped(const OverlappedProblem& problem, const OverlappedLaunch& plan, void* flags,
                       const Queue& queue);

void quantize(const QuantizeProblem& problem, const Queue& queue);

}  // namespace thrud::cuda

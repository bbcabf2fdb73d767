#include "cuda/linear/quantised_kernels.cuh"

namespace thrud::cuda::projection {

template void launch_quantised<WeightFormat::kFp8Blocks>(const Queue&, const Grid&, const Job&,
                                                         const LinearInstance&);

}  // namespace thrud::cuda::projection

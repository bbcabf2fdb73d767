#include <array>

#include "cuda/launch.cuh"
#include "cuda/linear/tensor_maps.h"

namespace thrud::cuda::projection {
namespace {

// Of bytes. The first dimension is contiguous.
template <size_t kRank>
CUtensorMap encoded(const void* data, const std::array<int64_t, kRank>& sizes,
                    const std::array<int64_t, kRank - 1>& strides,
                    const std::array<int, kRank>& box, CUtensorMapSwizzle swizzle,
                    CUtensorMapL2promotion fetch) {
  static auto* const encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  constexpr cuuint32_t kEveryElement[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, kRank, const_cast<void*>(data),
             reinterpret_cast<const cuuint64_t*>(sizes.data()),
             reinterpret_cast<const cuuint64_t*>(strides.data()),
             reinterpret_cast<const cuuint32_t*>(box.data()), kEveryElement,
             CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, fetch, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    fail(Fault::kDevice, "CUDA failed to describe a tensor: error ", status);
  return map;
}

}  // namespace

TensorMaps tensor_maps(const Job& job, const LinearInstance& instance) {
  TensorMaps maps{};
  if (!job.tiles.tensor_copies) return maps;
  const LinearProblem& problem = job.problem;
  const Weight& weight = problem.weight;
  const bool fetch_ahead = instance.x_rows > kNarrowXRows || job.stage.weight_width == kBankBytes;
  maps.weight = encoded<2>(
      weight.values.data, {weight.k / 8 * instance.bits(), weight.n}, {weight.values.stride},
      {kBankBytes, job.box_rows()}, CU_TENSOR_MAP_SWIZZLE_128B,
      fetch_ahead ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B : CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
  maps.x = encoded<3>(problem.x.data, {kBankBytes, problem.rows, weight.k / kSlab},
                      {problem.x.stride, kBankBytes},
                      {kBankBytes, instance.x_rows, job.tiles.depth / kSlab},
                      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
  if (weight.format == WeightFormat::kNvfp4) {
    maps.scales = encoded<2>(weight.block_scales.data, {weight.k / kNvfp4Block, weight.n},
                             {weight.block_scales.stride}, {job.stage.scale_width, job.box_rows()},
                             CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
  }
  return maps;
}

}  // namespace thrud::cuda::projection

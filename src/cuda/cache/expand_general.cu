// thrud_expand for general instances. Keys and values may differ in width, so each has a launch. A
// lane has 16 channels, which fits the widest row into a warp.
#include "cuda/cache/expand.cuh"
#include "cuda/launch.cuh"
#include "cuda/traits.cuh"

namespace thrud::cuda {
namespace {

template <int kDim>
using Task = ExpandTask<RowSlice<kDim>::kLanes>;

// All lanes of the warp must call this, since undoing the rotation shuffles.
template <Format kFormat, Part kPart, int kDim>
THRUD_DEVICE RowSlice<kDim> load_packed(const Cache& cache, TokenPlace at, int head) {
  using Row = RowSlice<kDim>;
  constexpr bool kKey = kPart == Part::kKey;
  const int channel = Row::first_channel();
  const uint8_t* codes =
      cache.side(kPart).block(at.page, head, at.block) + at.token * packed::kChunkRowBytes;
  Row row{};
  if (channel < kDim) {
#pragma unroll
    for (int i = 0; i < kSliceChannels; i += kFieldChannels) {
      unpack_field<packed::CodeOf<kFormat, kPart>, kDim>(codes, at.token, channel + i, row.x + i);
    }
  }
  const uint8_t* scales =
      cache.keys.block(at.page, head, at.block) + block_layout(kFormat, cache.stored).key_bytes;
  const float scale = load_element(scales, Dtype::kBf16, 2 * at.token + static_cast<int>(kPart));
  const int dim = cache.head.dim(kPart);
  const float* gains = kKey ? cache.key_gain : cache.value_gain;
  const Row gain = Row::calibration(channel < dim ? gains : nullptr, head, dim, 1);

  for (float& x : row.x) x *= scale;
  if constexpr (kKey || format_info(kFormat).rotates_values()) {
    row.apply_hadamard();
    row.apply_signs();
  }
#pragma unroll
  for (int i = 0; i < kSliceChannels; ++i) row.x[i] *= gain.x[i];
  return row;
}

template <Format kFormat, Part kPart, int kDim>
__global__ void __launch_bounds__(kExpandThreads)
    expand_part(const __grid_constant__ ExpandProblem problem) {
  ptx::wait_for_predecessor();
  const auto task = Task<kDim>::own(problem);
  const Tensor& out = kPart == Part::kKey ? problem.k : problem.v;
  const int channel = RowSlice<kDim>::first_channel();
#pragma unroll 1
  for (int head = task.first_head; head < task.end_head; ++head) {
    RowSlice<kDim> row;
    if constexpr (format_info(kFormat).packed) {
      row = load_packed<kFormat, kPart, kDim>(problem.cache, task.at, head);
    }
    if (channel >= out.dim) continue;
#pragma unroll
    for (int i = 0; i < kSliceChannels; i += kFieldChannels) {
      if constexpr (!format_info(kFormat).packed) {
        load_plain_field<kFormat>(problem.cache.side(kPart), task.at, head, channel + i, row.x + i);
      }
      task.store(out, head, channel + i, row.x + i);
    }
  }
}

template <Format kFormat, Part kPart, int kDim>
void launch_part(const ExpandProblem& problem, const Queue& queue) {
  launch<expand_part<kFormat, kPart, kDim>>(queue, {Task<kDim>::blocks(problem), kExpandThreads},
                                            problem);
}

}  // namespace

void expand_general(const ExpandProblem& problem, const Queue& queue) {
  with_traits<Kind::kGeneral>(instance_for(problem.cache), [&]<class T>(T /*traits*/) {
    launch_part<T::kFormat, Part::kKey, T::kKeyDim>(problem, queue);
    launch_part<T::kFormat, Part::kValue, T::kValueDim>(problem, queue);
  });
}

}  // namespace thrud::cuda

// thrud_expand for lean instances: a lane has 8 channels of both the key and the value.
#include "cuda/cache/expand.cuh"
#include "cuda/launch.cuh"
#include "cuda/traits.cuh"

namespace thrud::cuda {
namespace {

template <int kDim>
using Slice = RowSlice<kDim, kFieldChannels>;

template <int kDim>
struct KeyAndValue {
  Slice<kDim> key;
  Slice<kDim> value;
};

// All lanes of the warp must call this, since undoing the rotation shuffles. Every load comes
// before that, so that they wait for memory together.
template <Format kFormat, int kDim>
THRUD_DEVICE KeyAndValue<kDim> load_packed(const Cache& cache, TokenPlace at, int head) {
  constexpr BlockLayout kBlock = block_layout(kFormat, {kDim, kDim});
  const uint8_t* block = cache.keys.block(at.page, head, at.block);
  const uint8_t* codes = block + at.token * packed::kChunkRowBytes;
  const int channel = Slice<kDim>::first_channel();
  Slice<kDim> key;
  Slice<kDim> value;
  unpack_field<packed::CodeOf<kFormat, Part::kKey>, kDim>(codes, at.token, channel, key.x);
  unpack_field<packed::CodeOf<kFormat, Part::kValue>, kDim>(codes + kBlock.values_at(), at.token,
                                                            channel, value.x);
  const float2 scales = ptx::unpack(
      Dtype::kBf16, reinterpret_cast<const uint32_t*>(block + kBlock.key_bytes)[at.token]);
  const auto gain = Slice<kDim>::calibration(cache.key_gain, head, kDim, 1);
#pragma unroll
  for (int i = 0; i < kFieldChannels; ++i) {
    key.x[i] *= scales.x;
    value.x[i] *= scales.y;
  }

  key.apply_hadamard();
  key.apply_signs();
#pragma unroll
  for (int i = 0; i < kFieldChannels; ++i) key.x[i] *= gain.x[i];
  if constexpr (format_info(kFormat).rotates_values()) {
    value.apply_hadamard();
    value.apply_signs();
  }
  return {key, value};
}

template <Format kFormat, int kDim>
THRUD_DEVICE KeyAndValue<kDim> load_token(const Cache& cache, TokenPlace at, int head) {
  if constexpr (format_info(kFormat).packed) {
    return load_packed<kFormat, kDim>(cache, at, head);
  } else {
    KeyAndValue<kDim> token;
    load_plain_field<kFormat>(cache.keys, at, head, Slice<kDim>::first_channel(), token.key.x);
    load_plain_field<kFormat>(cache.values, at, head, Slice<kDim>::first_channel(), token.value.x);
    return token;
  }
}

template <Format kFormat, int kDim>
__global__ void __launch_bounds__(kExpandThreads)
    expand_rows(const __grid_constant__ ExpandProblem problem) {
  ptx::wait_for_predecessor();
  const auto task = ExpandTask<Slice<kDim>::kLanes>::own(problem);
#pragma unroll 1
  for (int head = task.first_head; head < task.end_head; ++head) {
    const auto token = load_token<kFormat, kDim>(problem.cache, task.at, head);
    task.store(problem.k, head, Slice<kDim>::first_channel(), token.key.x);
    task.store(problem.v, head, Slice<kDim>::first_channel(), token.value.x);
  }
}

}  // namespace

void expand(const ExpandProblem& problem, const Queue& queue) {
  const Instance instance = instance_for(problem.cache);
  if (instance.general()) return expand_general(problem, queue);
  with_traits<Kind::kLean>(instance, [&]<class T>(T /*traits*/) {
    const dim3 blocks = ExpandTask<Slice<T::kKeyDim>::kLanes>::blocks(problem);
    launch<expand_rows<T::kFormat, T::kKeyDim>>(queue, {blocks, kExpandThreads}, problem);
  });
}

}  // namespace thrud::cuda

// Attention waits for these kernels, so they work out all that they can before their own wait.
#define THRUD_MARKS_PATHS

#include <cuda_fp8.h>

#include "cuda/cache/packed_row.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/traits.cuh"

namespace thrud::cuda {
namespace {

constexpr int kBlockWarps = packed::kScaleCandidates;
constexpr int kThreads = kBlockWarps * ptx::kWarpSize;
constexpr int kPlainLaneChannels = 8;

struct Append : SlotProblem {
  uint64_t pages_per_slot;  // 2^64 / page_size, rounded up: exact for slots under 2^40.
};

// One row's way from k or v into the cache. blockIdx.y chooses keys or values.
class Route {
 public:
  THRUD_DEVICE Route(const Append& append, int row)
      : append_(append), head_(row % append.k.heads), token_(row / append.k.heads) {
    const Tensor& tensor = part() == Part::kKey ? append.k : append.v;
    const CacheSide& side = part() == Part::kKey ? append.cache.keys : append.cache.values;
    source_ = tensor.row(token_, head_);
    dtype_ = tensor.dtype;
    side_ = side;
    side_.data = side.block(0, head_, 0);
    if (append.slots != nullptr) ptx::prefetch_line(append.slots + token_);
  }

  THRUD_DEVICE static Part part() { return static_cast<Part>(blockIdx.y); }
  [[nodiscard]] THRUD_DEVICE int head() const { return head_; }
  [[nodiscard]] THRUD_DEVICE const uint8_t* source() const { return source_; }
  [[nodiscard]] THRUD_DEVICE Dtype dtype() const { return dtype_; }
  [[nodiscard]] THRUD_DEVICE const CacheSide& side() const { return side_; }

  struct Target {
    bool wanted;
    uint8_t* block;
    int token;
  };

  // After the wait.
  [[nodiscard]] THRUD_DEVICE Target target() const {
    int64_t slot = 0;
    rarely_if(
        append_.slots == nullptr, [&] { slot = append_.slot(token_); },
        [&] { slot = append_.slots[token_]; });
    const auto page = static_cast<uint32_t>(__umul64hi(slot, append_.pages_per_slot));
    const uint32_t offset = static_cast<uint32_t>(slot) - page * append_.cache.page_size;
    return {append_.cache.holds_slot(slot),
            side_.data + page * side_.page_stride + offset / kBlockTokens * side_.block_stride,
            static_cast<int>(offset % kBlockTokens)};
  }

 private:
  const Append& append_;
  int head_;
  int token_;
  const uint8_t* source_;
  Dtype dtype_;
  CacheSide side_;
};

template <int kDim, bool kGeneral>
__global__ void __launch_bounds__(kThreads) append_plain(const __grid_constant__ Append append) {
  using Row = RowSlice<kDim, kPlainLaneChannels>;
  mark<Path::kUsual>();
  ptx::let_successor_start();
  const int index =
      ptx::block_index() * (kThreads / Row::kLanes) + ptx::thread_index() / Row::kLanes;
  if (index >= append.k.tokens * append.k.heads) return;
  if (kGeneral && Row::first_channel() >= append.cache.head.dim(Route::part())) return;
  const Route route(append, index);
  ptx::prefetch_line(route.source() + 2 * Row::first_channel());

  ptx::wait_for_predecessor();
  const Route::Target target = route.target();
  const auto raw = load_slice<kPlainLaneChannels>(route.source(), Row::first_channel());
  const float scale = route.side().scale(route.head());
  uint8_t* stored = target.block + target.token * route.side().token_stride;
  const int lane = Row::first_channel() / kPlainLaneChannels;
  if (append.cache.format != Format::kFp8) {
    if (target.wanted) reinterpret_cast<uint4*>(stored)[lane] = raw.half(0);
    return;
  }
  const Row row = Row::widened(raw, route.dtype());
  const auto two = [&](int i) -> uint32_t {
    return __nv_cvt_float2_to_fp8x2({row.x[i] / scale, row.x[i + 1] / scale}, __NV_SATFINITE,
                                    __NV_E4M3);
  };
  const uint2 codes{two(0) | two(2) << 16, two(4) | two(6) << 16};
  if (target.wanted) reinterpret_cast<uint2*>(stored)[lane] = codes;
}

// Whether a lane's i-th channel is among a head's `dim`. The others are stored as zeros.
template <int kDim, bool kGeneral>
THRUD_DEVICE bool has_channel(int i, int dim) {
  using Fields = LaneFields<kDim>;
  return !kGeneral || Fields::first_channel() + i * Fields::kChannelStride < dim;
}

// A lane's channels of a calibration array that is `dim` wide, and may be absent.
template <int kDim, bool kGeneral>
class LaneCalibration {
 public:
  using Fields = LaneFields<kDim>;

  THRUD_DEVICE LaneCalibration(const float* array, int head, int dim)
      : first_(array == nullptr ? nullptr : array + head * dim + Fields::first_channel()),
        dim_(dim) {
    if (array != nullptr) ptx::prefetch_line(array + head * dim + ptx::lane_index() * dim / 32);
  }

  [[nodiscard]] THRUD_DEVICE typename Fields::Row load(float absent) const {
    typename Fields::Row row;
#pragma unroll
    for (int i = 0; i < Fields::kCount; ++i) {
      const bool present = first_ != nullptr && has_channel<kDim, kGeneral>(i, dim_);
      row.x[i] = present ? first_[i * Fields::kChannelStride] : absent;
    }
    return row;
  }

 private:
  const float* first_;
  int dim_;
};

template <class T, Part kPart, int kRowWarps>
THRUD_DEVICE void append_packed_row(const Append& append, const Route& route) {
  constexpr bool kKey = kPart == Part::kKey;
  constexpr bool kRotated = kKey || format_info(T::kFormat).rotates_values();
  constexpr int kDim = kKey ? T::kKeyDim : T::kValueDim;
  using Fields = LaneFields<kDim>;
  using Encoded = PackedRow<packed::CodeOf<T::kFormat, kPart>, kDim>;
  using Calibration = LaneCalibration<kDim, T::kGeneral>;
  const Cache& cache = append.cache;
  const int dim = T::kGeneral ? cache.head.dim(kPart) : kDim;
  const auto* source = reinterpret_cast<const uint16_t*>(route.source()) + Fields::first_channel();
  ptx::prefetch_line(source);
  const float* value_gain = T::kGeneral ? cache.value_gain : nullptr;
  const Calibration offset(kKey ? cache.key_offset : nullptr, route.head(), dim);
  const Calibration gain(kKey ? cache.key_gain : value_gain, route.head(), dim);
  const uint64_t flips[] = {rotation_signs<kDim>(Fields::group()) >> Fields::first_channel() % 64,
                            rotation_signs<kDim>(Fields::group() + 1) >> Fields::word()};
  const float norm = Fields::Row::rotation_norm();
  float factors[Fields::kCount];
#pragma unroll
  for (int i = 0; i < Fields::kCount; ++i) {
    factors[i] = ((flips[i / 8] >> i % 8 * Fields::kChannelStride & 1) != 0 ? -1.0F : 1.0F) * norm;
  }

  ptx::wait_for_predecessor();
  const Route::Target target = route.target();
  uint16_t raw[Fields::kCount];
#pragma unroll
  for (int i = 0; i < Fields::kCount; ++i) {
    raw[i] = has_channel<kDim, T::kGeneral>(i, dim) ? source[i * Fields::kChannelStride] : 0;
  }
  const auto offsets = offset.load(0);
  const auto gains = gain.load(1);

  typename Fields::Row row;
#pragma unroll
  for (int i = 0; i < Fields::kCount; ++i) {
    float x = ptx::unpack(route.dtype(), raw[i]).x;
    if constexpr (kKey || T::kGeneral) x = quick_quotient(x - offsets.x[i], gains.x[i]);
    // Never fused with the sums that follow, so that every kernel stores the same bytes.
    row.x[i] = kRotated ? __fmul_rn(x, factors[i]) : x;
  }
  if constexpr (kRotated) row.apply_hadamard();
  const auto encoded = Encoded::template best_of<kRowWarps>(row, ptx::warp_index() % kRowWarps);
  if constexpr (kRowWarps > 1) {
    if (!wins_in_block<kRowWarps>(encoded.rank())) return;
  }
  if (!target.wanted) return;
  encoded.store(target.block, target.token);
  constexpr BlockLayout kLayout = block_layout(T::kFormat, {T::kKeyDim, T::kValueDim});
  auto* scales =
      reinterpret_cast<uint16_t*>(target.block + (kKey ? kLayout.key_bytes : -kLayout.scale_bytes));
  if (ptx::lane_index() == 0) scales[2 * target.token + static_cast<int>(kPart)] = encoded.scale();
}

// The kRowWarps warps of a row share out its candidate scales. The bound of one block keeps the
// compiler from saving registers by starting some loads only after others have ended.
template <class T, int kRowWarps>
__global__ void __launch_bounds__(kThreads, 1)
    append_packed(const __grid_constant__ Append append) {
  mark<Path::kUsual>();
  ptx::let_successor_start();
  int index = ptx::block_index();
  if constexpr (kRowWarps == 1) {
    index = index * kBlockWarps + ptx::uniform(ptx::warp_index());
    if (index >= append.k.tokens * append.k.heads) return;
  }
  const Route route(append, index);
  if (Route::part() == Part::kKey) {
    append_packed_row<T, Part::kKey, kRowWarps>(append, route);
  } else {
    append_packed_row<T, Part::kValue, kRowWarps>(append, route);
  }
}

template <auto kKernel>
void launch_rows(const Append& append, int block_rows, const Queue& queue) {
  const int blocks = ceil_div(append.k.tokens * append.k.heads, block_rows);
  launch<kKernel>(queue, {dim3(blocks, 2), kThreads}, append);
}

// A block a row is the quickest while multiprocessors are idle, but repeats most of the work.
template <class T>
void launch_packed(const Append& append, const Queue& queue) {
  if (append.k.tokens * append.k.heads <= queue.sm_count) {
    launch_rows<append_packed<T, kBlockWarps>>(append, 1, queue);
  } else {
    launch_rows<append_packed<T, 1>>(append, kBlockWarps, queue);
  }
}

}  // namespace

void append(const SlotProblem& problem, const Queue& queue) {
  const Append append{problem, UINT64_MAX / problem.cache.page_size + 1};
  with_any_traits(instance_for(problem.cache), [&]<class T>(T /*traits*/) {
    if constexpr (format_info(T::kFormat).packed) {
      launch_packed<T>(append, queue);
    } else {
      launch_rows<append_plain<T::kKeyDim, T::kGeneral>>(
          append, kThreads * kPlainLaneChannels / T::kKeyDim, queue);
    }
  });
}

}  // namespace thrud::cuda

// Streams a piece through a ring of shared-memory stages: keys, values, keys, values, ...
//
// Each warp copies its own 16 tokens of every stage, and waits only for those. It alone reads them
// when they are keys. All warps read all the values, so a barrier must follow wait() and come
// before release() for those.
#pragma once

#include "cuda/attention/codecs.cuh"
#include "cuda/attention/pages.cuh"

namespace thrud::cuda {

struct Stages {
  SharedAddress first;
  int count;
  bool reads_once;  // No other block is expected to want the same bytes.
};

template <class Codec, int kBlockPitch>
class Pipeline {
 public:
  static constexpr int kStageBytes = kBlockWarps * kBlockPitch;

  // Starts to look up pages. `shared_view` is a copy of `view` that is not read before release().
  THRUD_DEVICE Pipeline(const AttentionProblem& problem, const Piece& piece, const View& view,
                        const View& shared_view, const Stages& stages)
      : problem_(problem), piece_(piece), view_(shared_view), stages_(stages) {
    look_up(view);
  }

  // Apart from the constructor, so that other loads can be issued while the page ids arrive.
  THRUD_DEVICE void fill() {
#pragma unroll 1
    for (int stage = 0; stage < stages_.count; ++stage) copy_next();
  }

  // The next stage, once this warp's block of it has arrived.
  [[nodiscard]] THRUD_DEVICE SharedAddress wait() const {
    ptx::wait_for_copies<kMaxStages - 1>(stages_.count - 1);
    __syncwarp();
    return stages_.first + stage_ * kStageBytes;
  }

  // Gives that stage to the next copy.
  THRUD_DEVICE void release() {
    copy_next();
    if (copies_ % (2 * ptx::kWarpSize) == 0) look_up(view_);
  }

  THRUD_DEVICE static SharedAddress own_block(SharedAddress stage) {
    return stage + ptx::warp_index() * kBlockPitch;
  }

  [[nodiscard]] THRUD_DEVICE bool met_bad_page() const { return pages_.met_bad_page(); }

 private:
  THRUD_DEVICE void look_up(const View& view) {
    pages_.look_up(problem_, piece_, {view.by_any.begin, view.by_any.end},
                   piece_.tiles.begin + copies_ / 2);
  }

  THRUD_DEVICE void copy_next() {
    const auto part = static_cast<Part>(copies_ % 2);
    const Cache& cache = problem_.cache;
    const uint8_t* from = pages_.block(cache, copies_ / 2 % ptx::kWarpSize, part);
    if (from != nullptr) {
      Codec::copy(own_block(stages_.first + stage_ * kStageBytes), from,
                  part == Part::kKey ? cache.keys : cache.values, part,
                  ptx::eviction_policy(stages_.reads_once));
    }
    ptx::commit_copies();
    stage_ = stage_ + 1 == stages_.count ? 0 : stage_ + 1;
    ++copies_;
  }

  const AttentionProblem& problem_;
  const Piece& piece_;
  const View& view_;
  Stages stages_;
  int stage_ = 0;
  uint32_t copies_ = 0;
  PageWalk<Codec::kPacked> pages_;
};

}  // namespace thrud::cuda

// A block's share of a product, as steps that stream through a ring of stages.
#pragma once

#include "cuda/linear/copy.cuh"

namespace thrud::cuda::projection {

// A problem with its tiles, and the layout that the host has worked out from them.
struct Job {
  LinearProblem problem;
  LinearTiles tiles;
  int32_t stage_bytes;
  int32_t steps_per_pass;
  int32_t rows_each;      // Of the weight, for each block,
  int32_t longer_blocks;  // and one more for this many.

  Job() = default;
  Job(const LinearProblem& problem, const LinearTiles& tiles)
      : problem(problem),
        tiles(tiles),
        stage_bytes(tiles.stage_bytes()),
        steps_per_pass(ceil_div(problem.weight.k, tiles.depth)),
        rows_each(problem.weight.n / tiles.blocks),
        longer_blocks(problem.weight.n % tiles.blocks) {}

  [[nodiscard]] THRUD_DEVICE int first_row_of(int block) const {
    return block * rows_each + lesser(block, longer_blocks);
  }
};

struct Step {
  int first_row;  // Of the weight.
  int first_k;
  int stage;
};

template <int kBits>
class Ring {
 public:
  THRUD_DEVICE Ring(const Job& job, const LinearTiles& tiles, uint8_t* memory, int block,
                    int first_x_row)
      : job_(job),
        tiles_(tiles),
        memory_(memory),
        begin_(job.first_row_of(block)),
        end_(job.first_row_of(block + 1)),
        first_x_row_(first_x_row) {}

  [[nodiscard]] THRUD_DEVICE Step first() const { return {begin_, 0, 0}; }
  [[nodiscard]] THRUD_DEVICE bool has(const Step& step) const { return step.first_row < end_; }

  [[nodiscard]] THRUD_DEVICE bool ends_pass(const Step& step) const {
    return step.first_k + tiles_.depth >= job_.problem.weight.k;
  }

  [[nodiscard]] THRUD_DEVICE Step after(const Step& step) const {
    const int stage = step.stage + 1 == tiles_.stages ? 0 : step.stage + 1;
    if (ends_pass(step)) return {step.first_row + tiles_.rows, 0, stage};
    return {step.first_row, step.first_k + tiles_.depth, stage};
  }

  [[nodiscard]] THRUD_DEVICE int steps() const {
    return ceil_div(end_ - begin_, tiles_.rows) * job_.steps_per_pass;
  }

  [[nodiscard]] THRUD_DEVICE int rows_of(const Step& step) const {
    return lesser(tiles_.rows, end_ - step.first_row);
  }

  [[nodiscard]] THRUD_DEVICE int x_rows() const {
    return lesser(tiles_.x_rows, job_.problem.rows - first_x_row_);
  }

  [[nodiscard]] THRUD_DEVICE uint8_t* stage_of(const Step& step) const {
    return memory_ + step.stage * job_.stage_bytes;
  }

  THRUD_DEVICE void request_weight(const Step& step) const {
    const Weight& weight = job_.problem.weight;
    const ptx::SharedAddress stage = ptx::shared_address(stage_of(step));
    const uint64_t policy = ptx::eviction_policy(job_.problem.rows <= tiles_.x_rows);
    copy_rows({stage, tiles_.weight_pitch(), tiles_.weight_bytes()},
              {weight.values.row(step.first_row), weight.values.stride}, rows_of(step),
              step.first_k / 8 * kBits, weight.k / 8 * kBits, policy);
    if constexpr (kBits == 4) {
      copy_rows({stage + tiles_.scales_at(), tiles_.scale_bytes(), tiles_.scale_bytes()},
                {weight.block_scales.row(step.first_row), weight.block_scales.stride},
                rows_of(step), step.first_k / kNvfp4Block, weight.k / kNvfp4Block,
                ptx::eviction_policy(false));
    }
  }

  THRUD_DEVICE void request_x(const Step& step) const {
    const Rows& x = job_.problem.x;
    copy_rows(
        {ptx::shared_address(stage_of(step)) + tiles_.x_at(), tiles_.x_pitch(), tiles_.x_bytes()},
        {x.row(first_x_row_), x.stride}, x_rows(), step.first_k * 2, job_.problem.weight.k * 2,
        ptx::eviction_policy(false));
  }

  // Every step ends one group of copies, even past the last, so that groups count steps.
  THRUD_DEVICE void request(const Step& step, bool with_weight) const {
    if (has(step)) {
      if (with_weight) request_weight(step);
      request_x(step);
    }
    end_group_of_copies();
  }

  THRUD_DEVICE void wait_for_oldest() const {
    wait_for_groups<kMaxLinearStages - 1>(tiles_.stages - 1);
    __syncthreads();
  }

 private:
  const Job& job_;
  const LinearTiles& tiles_;
  uint8_t* memory_;
  int begin_;
  int end_;
  int first_x_row_;
};

}  // namespace thrud::cuda::projection

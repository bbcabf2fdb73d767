// How a piece's rows leave the tile kernel. The members of a team first agree on each row's
// denominator and on a power of two that suits fp16, so that their results only need adding. Those
// pass through shared memory, and leave in whole lines.
#pragma once

#include "cuda/attention/common/output.cuh"
#include "cuda/attention/common/partials.cuh"
#include "cuda/attention/tile/memory.cuh"

namespace thrud::cuda {

template <class T, int kRows>
class TileResults {
 public:
  using Memory = TileMemory<T, kRows>;
  static constexpr int kSlices = T::kOutputDim / kGroupChannels;
  using Output = float[kSlices][kRows / 2];

  THRUD_DEVICE TileResults(const AttentionProblem& problem, const TileLaunch& launch,
                           const Partials& partials, Memory& memory)
      : problem_(problem),
        launch_(launch),
        partials_(partials),
        memory_(memory),
        piece_(memory.work.piece()),
        team_(memory.work.team()),
        busy_(memory.work.busy_members()) {}

  // The softmax has shared its sums. A barrier of the team must come before the next piece.
  THRUD_DEVICE void write(const Output& output) {
    const bool is_busy = ptx::uniform(team_.member < busy_);
    if (is_busy) share_peaks(output);
    team_.sync();
    // Only for racecheck, which can miss the first: see docs/kernels.md.
    if (ptx::uniform(team_.size > 1)) team_.sync();

    // Half of the warps find a member's factors. The others of the last member, which is the
    // likeliest to be idle, find what the rows sum to.
    const int row = Warpgroup::fresh_thread() % kMostRows;
    const bool finds_factor = Warpgroup::fresh_thread() < kMostRows;
    if (finds_factor ? is_busy && row < kRows
                     : team_.member == team_.size - 1 && row < piece_.rows) {
      const Totals totals = totals_of(row);
      finds_factor ? keep_factor(row, totals) : keep_header(row, totals);
    }
    if (is_busy) {
      Warpgroup::sync();
      stage(output);
    }
    team_.sync();
    if (ptx::uniform(team_.size > 1)) team_.sync();

    // Items are whole in large batches, where a jump to rare code does not show.
    const bool is_whole = ptx::uniform(piece_.count == 1);
    send_partials(is_whole ? 0 : piece_.rows);
    rarely_if(is_whole, [&] { send_output(); });
  }

 private:
  using Row = PacketRow<T::kValueDim>;
  static constexpr int kPitch = Memory::kShape.result_pitch();
  static constexpr int kMostRows = kWarpgroupThreads / 2;
  static constexpr int kMostMembers = Memory::kShape.most_warpgroups();
  static constexpr bool kRotated = format_info(T::kFormat).rotates_values();

  [[nodiscard]] THRUD_DEVICE Memory& member(int index) const {
    return memory_.member(index, launch_);
  }

  THRUD_DEVICE void share_peaks(const Output& output) const {
    float peaks[kRows / 4] = {};
#pragma unroll
    for (int column = 0; column < kRows / 4; ++column) {
#pragma unroll
      for (const auto& slice : output) {
        peaks[column] = fmaxf(peaks[column], fmaxf(fabsf(slice[element_of(column, 0)]),
                                                   fabsf(slice[element_of(column, 1)])));
      }
    }
    reduce_columns(
        peaks, [](float a, float b) { return fmaxf(a, b); },
        [&](int row, float peak) { atomicMax(memory_.rows.peaks + row, bits_as<uint32_t>(peak)); });
  }

  // Of a row, over the team.
  struct Totals {
    Anchor anchor;
    float terms;
    int excess;
    bool broken;
  };

  [[nodiscard]] THRUD_DEVICE Totals totals_of(int row) const {
    const auto terms_of = [&](Memory& memory) {
      const float4 four = memory.rows.of_warps(row);
      return (four.x + four.y) + (four.z + four.w);
    };
    Memory& first = member(0);
    Totals totals{first.rows.anchor(row), terms_of(first), 0, first.bad_pages.any()};
    auto peak = bits_as<float>(first.rows.peaks[row]);
#pragma unroll 1
    for (int i = 1; i < busy_; ++i) {
      Memory& other = member(i);
      const Anchor anchor = other.rows.anchor(row);
      const float lead = anchor.over(totals.anchor);
      const float kept = ptx::exp2_fast(fminf(-lead, 0));
      const float added = ptx::exp2_fast(fminf(lead, 0));
      if (lead > 0) totals.anchor = anchor;
      totals.terms = fmaf(totals.terms, kept, terms_of(other) * added);
      peak = fmaf(peak, kept, bits_as<float>(other.rows.peaks[row]) * added);
      totals.broken |= other.bad_pages.any();
    }
    totals.excess = partial_excess(peak);
    return totals;
  }

  THRUD_DEVICE void keep_factor(int row, const Totals& totals) const {
    const float weight = ptx::exp2_fast(memory_.rows.anchor(row).over(totals.anchor));
    memory_.rows.factors[row] = weight * power_of_two(-totals.excess);
  }

  THRUD_DEVICE void keep_header(int row, const Totals& totals) const {
    const float terms = totals.broken || piece_.request.broken ? NAN : totals.terms;
    // Capped scores have had their offset.
    const PartialHeader header{
        Denominator::of(totals.anchor, terms),
        partial_unit(totals.excess, terms, Codec<T>::kUnit * memory_.scales().y),
        problem_.softcap == 0 ? member(0).rows.maps[row].offset : 0};
    rarely_if(
        piece_.count == 1,
        [&] {
          const Denominator whole = header.denominator.raised_by(header.offset);
          memory_.rows.units[row] =
              header.unit * OutputRow::of(problem_, piece_, row).finish(problem_, whole, true);
        },
        [&] { partials_.headers[piece_.partial_row(piece_.index) + row] = header; });
  }

  THRUD_DEVICE void stage(const Output& output) const {
    const auto thread = static_cast<uint32_t>(Warpgroup::fresh_thread());
    const SharedAddress start = memory_.stream() + thread / ptx::kWarpSize * kSlices * 32;
    float2 factors[kRows / 8];
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
      factors[i] = *reinterpret_cast<const float2*>(memory_.rows.factors + row_of_column(2 * i));
    }
#pragma unroll
    for (int i = 0; i < kRows / 8; ++i) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const float* x = output[slice] + 4 * i;
        const float4 four{x[0] * factors[i].x, x[1] * factors[i].y, x[2] * factors[i].x,
                          x[3] * factors[i].y};
        stage_tile(start + 8 * i * kPitch + slice * 32, four);
      }
    }
  }

  // Of 16 channels x 8 rows.
  THRUD_DEVICE static void stage_tile(SharedAddress to, float4 x) {
    constexpr Dtype kType = Dtype::kFp16;
    if constexpr (Codec<T>::kInterleaved) {
      to += accumulator_column(0) * kPitch + accumulator_row(0) * 4;
      ptx::store_shared(to, ptx::pack(kType, x.x, x.z));
      ptx::store_shared(to + kPitch, ptx::pack(kType, x.y, x.w));
    } else {
      ptx::store_columns(to, kPitch, 16, {ptx::pack(kType, x.x, x.y), ptx::pack(kType, x.z, x.w)});
    }
  }

  [[nodiscard]] THRUD_DEVICE uint4 sum_of_members(SharedAddress first) const {
    uint4 sum = ptx::load_16_shared(first);
#pragma unroll
    for (int i = 1; i < kMostMembers; ++i) {
      if (i >= busy_) continue;
      const uint4 own = ptx::load_16_shared(first + i * launch_.warpgroup_bytes);
      sum = {ptx::sum_of_fp16_pairs(sum.x, own.x), ptx::sum_of_fp16_pairs(sum.y, own.y),
             ptx::sum_of_fp16_pairs(sum.z, own.z), ptx::sum_of_fp16_pairs(sum.w, own.w)};
    }
    return sum;
  }

  // Calls use(row, packets) with the team's sum for each row, rotated back if the format needs it.
  template <Path kPath, class Use>
  THRUD_DEVICE void for_each_row(int rows, const Use& use) const {
    const Rotation<T::kValueDim> rotation;
    Packet signs[Row::kPackets];
#pragma unroll
    for (int i = 0; i < Row::kPackets; ++i) signs[i] = rotation.signs(i);
    const SharedAddress start = member(0).stream() + 2 * Row::channel(0);
    const int step = team_.threads() / Row::kLanes;
#pragma unroll 1
    for (int index = team_.thread() / Row::kLanes; marked<kPath>(ptx::uniform(index < rows));
         index += step) {
      uint4 packets[Row::kPackets];
      Row row;
#pragma unroll
      for (int i = 0; i < Row::kPackets; ++i) {
        packets[i] = sum_of_members(start + index * kPitch + i * Row::kLanes * kCopyBytes);
        row.packets[i] = Packet::widened(packets[i], Dtype::kFp16);
      }
      if constexpr (kRotated) {
        rotation.template transform<false>(row);
#pragma unroll
        for (int i = 0; i < Row::kPackets; ++i) {
          row.packets[i] *= signs[i];
          packets[i] = row.packets[i].narrowed(Dtype::kFp16);
        }
      }
      if (index < rows) use(index, packets, row);
    }
  }

  THRUD_DEVICE void send_partials(int rows) const {
    constexpr int kRowPackets = T::kOutputDim / kPacketChannels;
    uint4* const to = partials_.packets + int64_t{piece_.partial_row(piece_.index)} * kRowPackets +
                      Row::channel(0) / kPacketChannels;
    for_each_row<Path::kUsual>(rows, [&](int index, const uint4* packets, const Row& /*row*/) {
#pragma unroll
      for (int i = 0; i < Row::kPackets; ++i)
        to[index * kRowPackets + i * Row::kLanes] = packets[i];
    });
  }

  THRUD_DEVICE void send_output() const {
    const Piece piece = piece_;
    const float* units = member(team_.size - 1).rows.units;
    for_each_row<Path::kRare>(piece.rows, [&](int index, const uint4* /*packets*/, Row row) {
      uint8_t* to = OutputRow::of(problem_, piece, index).address(problem_);
#pragma unroll
      for (int i = 0; i < Row::kPackets; ++i) {
        if (!T::kComplete && Row::channel(i) >= problem_.out.dim) continue;
        row.packets[i] *= units[index];
        store_packet<Path::kRare>(to, problem_.out.dtype, Row::channel(i), row.packets[i]);
      }
    });
  }

  const AttentionProblem& problem_;
  const TileLaunch& launch_;
  const Partials& partials_;
  Memory& memory_;
  const Piece& piece_;
  const Team team_;
  const int busy_;
};

}  // namespace thrud::cuda

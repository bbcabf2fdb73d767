// The one algorithm, included into each instruction set's namespace once its Isa is defined.
//
// Each output is a dot product, summed lane by lane. A chunk of a panel of the weight is decoded
// into L1, and multiplied by a few rows of x at a time while the next panel is fetched. For
// one or two rows of x, the weight goes straight into registers instead.
#pragma once

namespace thrud::cpu::THRUD_SET {

using Operand = Isa::Operand;

inline constexpr int kValues = kVectorBytes / Isa::kOperandBytes;  // In one operand.
inline constexpr int kChunkOperands = 2048 / kVectorBytes;

// A codec has kBits, kFactor (what its values are too small by), and decode(), which reads the
// kValues values from k on. Past a row's `length` this gives zeros.
template <class Codec>
THRUD_INLINE void decode_run(const uint8_t* row, const uint8_t* scales, int k, int length,
                             int count, Operand* to) {
  const int whole = lesser(count, (length - k) / kValues);
  const uint8_t* from = row + int64_t{k} * Codec::kBits / 8;
  for (int i = 0; i < whole; ++i, from += kValues * Codec::kBits / 8) {
    to[i] = Codec::decode(from, scales, k + i * kValues);
  }
  if (whole == count) return;
  uint8_t last[kVectorBytes] = {};
  memcpy(last, from, (length - k) % kValues * Codec::kBits / 8);
  to[whole] = Codec::decode(last, scales, k + whole * kValues);
}

struct Chunk {
  Operand rows[kPanelRows][kChunkOperands];
  int count;

  [[nodiscard]] THRUD_INLINE Operand operand(int n, int at) const { return rows[n][at]; }
};

// The whole operands of a panel, decoded as they are used.
template <class Codec>
struct StoredPanel {
  const uint8_t* rows[kPanelRows];
  const uint8_t* scales[kPanelRows];
  int count;

  [[nodiscard]] THRUD_INLINE Operand operand(int n, int at) const {
    return Codec::decode(rows[n] + int64_t{at} * (kValues * Codec::kBits / 8), scales[n],
                         at * kValues);
  }
};

// Memory to fetch during a product: `step` bytes, a line at most for each row of the panel, for
// every operand.
struct Ahead {
  const uint8_t* at;
  int step;
};

template <int kXRows, class Source>
THRUD_INLINE void add_chunk(const Source& chunk, Rows x, Floats (*sums)[kPanelRows], Ahead ahead) {
  Floats kept[kXRows][kPanelRows];
  THRUD_UNROLL
  for (int i = 0; i < kXRows * kPanelRows; ++i) {
    kept[i / kPanelRows][i % kPanelRows] = sums[i / kPanelRows][i % kPanelRows];
  }
  for (int at = 0; at < chunk.count; ++at, ahead.at += ahead.step) {
    for (int line = 0; line < ahead.step; line += kCacheLineBytes) {
      __builtin_prefetch(ahead.at + line, 0, 2);
    }
    Operand inputs[kXRows];
    THRUD_UNROLL
    for (int m = 0; m < kXRows; ++m)
      inputs[m] = load<Operand>(x.row(m) + int64_t{at} * kVectorBytes);
    THRUD_UNROLL
    for (int n = 0; n < kPanelRows; ++n) {
      const Operand weights = chunk.operand(n, at);
      THRUD_UNROLL
      for (int m = 0; m < kXRows; ++m)
        kept[m][n] = Isa::multiply_add(weights, inputs[m], kept[m][n]);
    }
  }
  THRUD_UNROLL
  for (int i = 0; i < kXRows * kPanelRows; ++i) {
    sums[i / kPanelRows][i % kPanelRows] = kept[i / kPanelRows][i % kPanelRows];
  }
}

template <int kMost, class Source>
THRUD_INLINE void add_rows(int rows, const Source& chunk, Rows x, Floats (*sums)[kPanelRows],
                           Ahead ahead) {
  if (rows >= kMost) return add_chunk<kMost>(chunk, x, sums, ahead);
  if constexpr (kMost > 1) add_rows<kMost - 1>(rows, chunk, x, sums, ahead);
}

// The groups of x share the fetching of `bytes` at `next`, so that memory is never idle.
inline void add_all_rows(int rows, const Chunk& chunk, Rows x, Floats (*sums)[kPanelRows],
                         const uint8_t* next, int bytes) {
  const int step = ceil_div(bytes, ceil_div(rows, Isa::kXRows) * chunk.count);
  for (int m = 0; m < rows; m += Isa::kXRows, next += int64_t{step} * chunk.count) {
    add_rows<Isa::kXRows>(rows - m, chunk, {x.row(m), x.stride}, sums + m, {next, step});
  }
}

using Quad = float __attribute__((vector_size(16)));

// Lane n is the total of sums[n].
THRUD_INLINE Quad totals_of(const Floats (&sums)[kPanelRows]) {
  static_assert(kPanelRows == 4);
  Quad folded[kPanelRows];
  THRUD_UNROLL
  for (int n = 0; n < kPanelRows; ++n) {
    const auto quads = as<Several<Quad, kLanes / 4>>(sums[n]);
    folded[n] = quads.at[0];
    THRUD_UNROLL
    for (int i = 1; i < kLanes / 4; ++i) folded[n] += quads.at[i];
  }
  const auto lane = [&](int i) {
    return Quad{folded[0][i], folded[1][i], folded[2][i], folded[3][i]};
  };
  return (lane(0) + lane(1)) + (lane(2) + lane(3));
}

inline void write_panel(const LinearProblem& problem, int first, int count, float factor,
                        const Floats (*sums)[kPanelRows]) {
  const Weight& weight = problem.weight;
  Quad scales = Quad{} + 1;
  Quad biases{};
  for (int n = 0; n < count; ++n) {
    if (weight.scales != nullptr)
      scales[n] = weight.scales[int64_t{first + n} * weight.scale_stride];
    if (problem.bias != nullptr) biases[n] = load_element(problem.bias, problem.dtype, first + n);
  }
  for (int m = 0; m < problem.rows; ++m) {
    const Quad totals = totals_of(sums[m]) * factor * scales + biases;
    for (int n = 0; n < count; ++n) {
      float y = totals[n];
      if (problem.residual.data != nullptr) {
        y += load_element(problem.residual.row(m), problem.dtype, first + n);
      }
      store_element(problem.out.row(m), problem.gated ? Dtype::kFp32 : problem.dtype, first + n, y);
    }
  }
}

template <class Codec>
void multiply_with(const LinearProblem& problem, Rows x, int first_row, int end_row) {
  const Weight& weight = problem.weight;
  const int operands = ceil_div(weight.k, kValues);
  constexpr int kOperandBytes = kValues * Codec::kBits / 8;

  // Far enough to cover memory's latency, even with short rows.
  const int64_t distance = greater<int64_t>(kPanelRows * weight.values.stride, 8192);
  Chunk chunk;
  Floats sums[kLinearXRows][kPanelRows];
  for (int first = first_row; first < end_row; first += kPanelRows) {
    const int count = lesser(kPanelRows, end_row - first);
    memset(sums, 0, problem.rows * sizeof sums[0]);
    StoredPanel<Codec> panel{{}, {}, problem.rows <= kDirectXRows ? weight.k / kValues : 0};
    for (int n = 0; n < kPanelRows; ++n) {
      panel.rows[n] = weight.values.row(first + lesser(n, count - 1));
      panel.scales[n] = weight.block_scales_of(first + lesser(n, count - 1));
    }
    if (panel.count > 0) {
      add_rows<kDirectXRows>(problem.rows, panel, x, sums,
                             {panel.rows[0] + distance, kPanelRows * kOperandBytes});
    }
    for (int at = panel.count; at < operands; at += kChunkOperands) {
      chunk.count = lesser(kChunkOperands, operands - at);
      for (int n = 0; n < kPanelRows; ++n) {
        decode_run<Codec>(panel.rows[n], panel.scales[n], at * kValues, weight.k, chunk.count,
                          chunk.rows[n]);
      }
      add_all_rows(problem.rows, chunk, {x.data + int64_t{at} * kVectorBytes, x.stride}, sums,
                   panel.rows[0] + distance + int64_t{at} * kPanelRows * kOperandBytes,
                   chunk.count * kPanelRows * kOperandBytes);
    }
    write_panel(problem, first, count, Codec::kFactor, sums);
  }
}

template <class Codec>
void prepare_with(const LinearProblem& problem, int row, WrittenRows prepared) {
  const int k = problem.weight.k;
  decode_run<Codec>(problem.x.row(row), nullptr, 0, k, ceil_div(k, kValues),
                    reinterpret_cast<Operand*>(prepared.row(row)));
}

}  // namespace thrud::cpu::THRUD_SET

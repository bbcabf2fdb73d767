// A case set up on a device, ready to run.
//
// Whatever no row may see is hostile: unseen tokens, page tails, the workspace and the outputs hold
// NaN, and the page table's unseen entries lie outside the cache.
#pragma once

#include "support/placement.h"

namespace thrud_test {

struct Result {
  std::vector<double> out;  // [tokens, q_heads, v_head_dim].
  std::vector<double> lse;
};

class Scene {
 public:
  Scene(const Device& on, const Case& described);
  Scene(const Scene&) = delete;
  Scene& operator=(const Scene&) = delete;

  [[nodiscard]] thrud_status launch() { return thrud_attention(&context, &args); }

  // Waits. Throws if bytes beside the workspace were written, or a counter is not zero.
  [[nodiscard]] Result result();

  // Spoils the outputs, launches, and returns the result.
  [[nodiscard]] Result run();

  // Over what the device holds now.
  [[nodiscard]] Result reference();

  void spoil_outputs();
  [[nodiscard]] thrud_attention_shape shape() const;

  const Device device;
  const Case call;
  const Placement placement;

  // Tests may edit all of these before a launch.
  Cache cache;
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor out;
  Array<float> lse;
  Array<int32_t> page_table;
  Array<int32_t> seq_lens;
  Array<int32_t> q_starts;
  Array<int64_t> slots;
  Array<uint8_t> causal;
  Array<float> sinks;
  Array<int64_t> tree_mask;
  Array<Span> spans;
  Array<float> alibi_slopes;
  Array<int32_t> counters;
  thrud_context context;
  Memory workspace;  // Between guard bytes.
  thrud_attention_args args;

 private:
  [[nodiscard]] thrud_attention_args arguments(Side side);
  [[nodiscard]] int64_t workspace_bytes() const;
};

}  // namespace thrud_test

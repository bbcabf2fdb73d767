// The CUDA kernels, for callers that include no CUDA header. Failures throw Error.
#pragma once

#include <string>

#include "core/expand.h"
#include "plan/tile.h"

namespace thrud::cuda {

struct DeviceInfo {
  std::string name;
  int capability;       // 90 for 9.0.
  int code_capability;  // What the kernels that it loads were written for. 0 if the build has none.
  bool wgmma;           // Whether those use it. Code for sm_90 without the "a" does not.
  int sm_count;
  int shared_per_block;
  int shared_per_sm;
};

// Asks the driver once for each device.
const DeviceInfo& device_info(int index);

// Makes a device the thread's current one, and puts back what was current before.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  void* previous_context_ = nullptr;
  void (*restore_)(void* context) = nullptr;  // Null if the device was current already.
};

struct Queue {
  void* stream;
  int device;
  int sm_count;
  bool dependent_launch;  // A kernel may start before its predecessor ends, and waits by itself.
};

// Throws if a partial build left out these kernels.
void check_built(const Instance& instance);

void attend_tiles(const AttentionProblem& problem, TileLaunch tile, void* workspace,
                  const Queue& queue);

// Serves the requests with at least min_rows rows for each KV head. Hopper only, and no trees.
void attend_chunks(const AttentionProblem& problem, int min_rows, const Queue& queue);

// Multiplies attention's finished output by the cache's value_gain.
void apply_value_gain(const AttentionProblem& problem, const Queue& queue);

void append(const SlotProblem& problem, const Queue& queue);
void read(const SlotProblem& problem, const Queue& queue);
void expand(const ExpandProblem& problem, const Queue& queue);
void add_sums(const SumsProblem& problem, const Queue& queue);
void merge(const MergeProblem& problem, const Queue& queue);
void plain_read(const void* data, int64_t bytes, const Queue& queue);

}  // namespace thrud::cuda

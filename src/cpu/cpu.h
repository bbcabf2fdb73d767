// The CPU kernels. The caller has checked every argument, lengths, page ids and slots included.
#pragma once

#include "core/expand.h"
#include "core/problem.h"

namespace thrud::cpu {

enum class InstructionSet : int32_t { kPortable, kAvx2, kAvx512, kAvx512Vbmi, kNeon };

// Whether this build has the set's kernels and this processor runs them.
bool supports(InstructionSet set);

// Whether this x86-64 processor has AMX for bf16, and Linux lets this process use it.
bool may_use_amx();

struct Options {
  InstructionSet set;
  int threads;  // At least 1.
};

// OpenMP's thread count.
int default_threads();

// Never less for more requests or tokens.
int64_t attention_workspace_bytes(const AttentionShape& shape, const Options& options);
void attention(const AttentionProblem& problem, void* workspace, const Options& options);

void append(const SlotProblem& problem, const Options& options);
void read(const SlotProblem& problem, const Options& options);
void expand(const ExpandProblem& problem, const Options& options);
void merge(const MergeProblem& problem, const Options& options);
void add_sums(const SumsProblem& problem, const Options& options);
void plain_read(const void* data, int64_t bytes, const Options& options);

// `sums` is SumsProblem's array. It is finite, and both counts are positive.
void fit_calibration(const double* sums, int kv_heads, int head_dim, int64_t key_count,
                     int64_t query_count, float* offset, float* gain);

// The same array, of values in the place of keys. It is finite.
void fit_value_gain(const double* sums, int kv_heads, int head_dim, float* gain);

}  // namespace thrud::cpu

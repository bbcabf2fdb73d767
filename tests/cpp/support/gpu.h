// All that the tests need of the CUDA runtime. Work goes to one stream, and failures throw.
#pragma once

#include <cstdint>
#include <functional>

namespace thrud_test::gpu {

// False without a GPU, and in a CPU-only build. Nothing else here may be called then.
bool present();

void* stream();
void* allocate(int64_t bytes);
void release(void* memory);
void fill(void* memory, uint8_t byte, int64_t bytes);

// Copies in any direction, and waits.
void copy(void* to, const void* from, int64_t bytes);

// Copies whole 4-byte words in a kernel that lets the next one start, dawdles, and then writes.
void copy_late(void* to, const void* from, int64_t bytes);

// Adds the number of 4-byte words that differ to `count`. All are on the device, and it does not
// wait.
void count_differences(const void* a, const void* b, int64_t bytes, uint32_t* count);

// Takes up some multiprocessors for a moment, from another stream.
void disturb();

// Captures what `work` launches, and returns the function that replays it.
std::function<void()> capture(const std::function<void()>& work);

// How many of the kernels that `work` launches may start before their predecessor ends.
int count_dependent_launches(const std::function<void()>& work);

}  // namespace thrud_test::gpu

// The head shapes that tests go through.
#pragma once

#include <iosfwd>

#include "support/cache.h"

namespace thrud_test {

// Packed formats store these as they are, and each has its own kernels.
inline constexpr Head kStoredHeads[] = {{64, 64},   {96, 96},   {128, 128}, {192, 128},
                                        {192, 192}, {256, 256}, {512, 512}};

// Each is filled with zeros somewhere, and each stored shape is filled by one of them.
inline constexpr Head kFilledHeads[] = {{32, 32},   {48, 48},   {80, 80},  {112, 112},
                                        {160, 160}, {208, 208}, {144, 48}, {32, 176},
                                        {128, 64},  {512, 96},  {240, 512}};

// One for each general CUDA instance, which serves it even without the rare masks.
inline constexpr Head kGeneralHeads[] = {{48, 32},   {80, 96},   {112, 80}, {192, 128},
                                         {160, 160}, {208, 256}, {512, 512}};

// Packed formats have a lean CUDA instance for it, and plain ones do not.
inline constexpr Head kLeanOnlyIfPacked = {96, 96};

// False only for a 16-bit head of 512 on a GPU that refuses it for want of shared memory.
bool serves(const Device& device, thrud_format format, Head head);

// "d96", or "d192x128", as a test's name may have it.
std::ostream& operator<<(std::ostream& stream, Head head);

}  // namespace thrud_test

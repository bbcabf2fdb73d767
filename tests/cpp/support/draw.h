// Random cases, each small enough for the reference to check in a few milliseconds.
#pragma once

#include "support/case.h"
#include "support/random.h"

namespace thrud_test {

enum class Step : uint8_t {
  kDecode,  // One token for each request.
  kVerify,  // A few tokens.
  kTree,    // Up to 64, as a tree.
  kChunk,   // Up to thousands of rows.
  kMixed,   // Chunks beside decodes and padding.
  kCrowd,   // Hundreds of short requests.
};

Step draw_step(Random& random);

enum class Variety : uint8_t {
  kLean,     // What CUDA's lean kernels serve: their heads, and the common masks.
  kGeneral,  // Any head, the rare masks, ALiBi and a value gain.
};

// Lean for even draws and general for odd ones.
Variety variety_of(int draw);

// Uses every option but the device's.
Case draw_case(Random& random, const Device& device, thrud_format format, Step step,
               Variety variety);

// Mostly few threads or multiprocessors: small calls then fill them as large ones fill a real GPU.
Device draw_workers(Random& random, const Device& device);

std::vector<int64_t> draw_tree(Random& random, int tokens);

// Near the step, in any order. They may overlap, be empty or reversed, and pass either end.
std::vector<Span> draw_spans(Random& random, int length, int tokens);

}  // namespace thrud_test

#include <gtest/gtest.h>
#include <omp.h>

int main(int argc, char** argv) {
  // The same splits on every machine, and room to run many shards at once.
  omp_set_num_threads(2);
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}

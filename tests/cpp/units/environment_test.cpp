// What the library makes of its environment variable and of the machine's driver.
#include <gtest/gtest.h>

#include "api/switches.h"
#include "cuda/driver.h"

namespace thrud {
namespace {

TEST(DependentLaunch, IsOnUnlessTheVariableIsZero) {
  EXPECT_TRUE(api::allows_dependent_launch(nullptr));
  EXPECT_TRUE(api::allows_dependent_launch(""));
  EXPECT_TRUE(api::allows_dependent_launch("1"));
  EXPECT_FALSE(api::allows_dependent_launch("0"));
  EXPECT_THROW(api::allows_dependent_launch("off"), Error);
}

TEST(OldDriver, IsOfferedOnlyAToolkitThatCanBuildThrud) {
  EXPECT_EQ(cuda::driver_remedy(12080, 13000),
            "the NVIDIA driver is for CUDA 12.8, but Thrud was built with CUDA 13.0; update the "
            "driver, or build Thrud again for this GPU with CUDA 12.8");
  EXPECT_TRUE(cuda::driver_remedy(12020, 13000).ends_with("this GPU with CUDA 12.5"));
  EXPECT_TRUE(cuda::driver_remedy(11040, 12060).ends_with("; update the driver"));
  EXPECT_TRUE(cuda::driver_remedy(0, 13000).starts_with("no NVIDIA driver was found"));
}

}  // namespace
}  // namespace thrud

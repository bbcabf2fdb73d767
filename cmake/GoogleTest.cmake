# Provides GTest::gtest: the system's, or else a copy that is downloaded into the build folder.

find_package(GTest QUIET)
if(GTest_FOUND)
  return()
endif()

set(archive "$ENV{THRUD_GOOGLETEST}")
if(NOT archive)
  set(archive https://github.com/google/googletest/archive/refs/tags/release-1.12.1.tar.gz)
endif()
message(STATUS "GoogleTest is not installed, so it is fetched from ${archive}. Without a network, "
               "install libgtest-dev or gtest-devel, or set THRUD_GOOGLETEST to a copy of that file.")

include(FetchContent)
FetchContent_Declare(
  googletest
  URL "${archive}"
  URL_HASH SHA256=81964fe578e9bd7c94dfdb09c8e4d6e6759e19967e397dbea48d1c10e45d0df2)

# A function, so that these settings reach GoogleTest alone.
function(thrud_add_googletest)
  set(CMAKE_POLICY_DEFAULT_CMP0077 NEW) # Lets the variables below override its options.
  set(CMAKE_POLICY_VERSION_MINIMUM 3.10) # CMake 4 warns of the older version that it asks for.
  set(BUILD_GMOCK OFF)
  set(BUILD_SHARED_LIBS OFF)
  set(INSTALL_GTEST OFF) # It would otherwise land in Thrud's wheel.
  FetchContent_MakeAvailable(googletest)
endfunction()
thrud_add_googletest()

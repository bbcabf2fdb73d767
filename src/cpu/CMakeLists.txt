# No file here takes -m flags: each of sets/ names its own target. kernels.h says why.
target_sources(
  thrud_objects
  PRIVATE attention.cpp
          cache.cpp
          calibration.cpp
          dispatch.cpp
          merge.cpp
          sets/avx2.cpp
          sets/avx512.cpp
          sets/portable.cpp)

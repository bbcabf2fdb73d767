# No file here takes -m flags: each of sets/ names its own target. kernels.h says why.
target_sources(
  thrud_objects
  PRIVATE attention.cpp
          cache.cpp
          calibration.cpp
          dispatch.cpp
          linear/avx2.cpp
          linear/avx512.cpp
          linear/avx512_bf16.cpp
          linear/linear.cpp
          linear/portable.cpp
          merge.cpp
          sets/avx2.cpp
          sets/avx512.cpp
          sets/avx512_vbmi.cpp
          sets/neon.cpp
          sets/portable.cpp)

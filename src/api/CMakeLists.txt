target_sources(thrud_objects PRIVATE
  attention_arguments.cpp
  cache_arguments.cpp
  cpu_device.cpp
  expand_arguments.cpp
  host_checks.cpp
  linear_arguments.cpp
  tensor_arguments.cpp
  thrud.cpp)

if(THRUD_CUDA_ARCHS)
  target_sources(thrud_objects PRIVATE cuda_device.cpp)
else()
  target_sources(thrud_objects PRIVATE no_cuda_device.cpp)
endif()

list(JOIN THRUD_CUDA_ARCHS "," architectures)
set_property(SOURCE thrud.cpp cuda_device.cpp TARGET_DIRECTORY thrud_objects APPEND PROPERTY
  COMPILE_DEFINITIONS THRUD_CUDA_ARCHITECTURES="${architectures}")

set(THRUD_CUDA_KERNELS "" CACHE STRING
  "Build attention only for these formats and head dims, such as fp6_128;bf16_256. Empty: all")
option(THRUD_CUDA_FORBID_SPILLS "Fail the build if a kernel spills registers" OFF)

# Each instance is a file, so that they compile in parallel.
set(list_file ${PROJECT_SOURCE_DIR}/src/core/instances.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${list_file})
file(READ ${list_file} list_text)
set(entry "{Format::k([A-Za-z0-9]+), +kHead([0-9]+)}")
string(REGEX MATCHALL "${entry}" instances "${list_text}")
set(built "")
foreach(instance IN LISTS instances)
  string(REGEX MATCH "${entry}" instance "${instance}")
  string(TOLOWER "${CMAKE_MATCH_1}_${CMAKE_MATCH_2}" name)
  set(arguments "Format::k${CMAKE_MATCH_1}, kHead${CMAKE_MATCH_2}.key_dim")
  if(NOT THRUD_CUDA_KERNELS OR name IN_LIST THRUD_CUDA_KERNELS)
    configure_file(attention/instance.cu.in attention_${name}.cu @ONLY)
    target_sources(thrud_objects PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/attention_${name}.cu")
    string(APPEND built "Kernels::of<${arguments}>(),\n")
  endif()
endforeach()
if(NOT built)
  message(FATAL_ERROR "THRUD_CUDA_KERNELS (${THRUD_CUDA_KERNELS}) names no kernel; try fp6_128")
endif()
configure_file(attention/built_kernels.inc.in built_kernels.inc @ONLY)

target_sources(thrud_objects PRIVATE
  attention/attention.cu
  attention/merge_outputs.cu
  cache/append.cu
  cache/expand.cu
  cache/read.cu
  cache/sums.cu
  device.cu
  linear/instances/fp8.cu
  linear/instances/fp8_blocks.cu
  linear/instances/int8.cu
  linear/instances/nvfp4.cu
  linear/linear.cu
  linear/overlapped.cu
  linear/quantize.cu
  linear/tensor_maps.cu
  plain_read.cu)
target_include_directories(thrud_objects PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
set_target_properties(thrud_objects PROPERTIES
  CUDA_STANDARD 20 CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)

# "80@90" is the code for sm_80 assembled for sm_90, which tests an older GPU's path on a newer one.
set(flags "")
foreach(arch IN LISTS THRUD_CUDA_ARCHS)
  string(REGEX REPLACE "@.*" "" source "${arch}")
  string(REGEX REPLACE ".*@" "" machine "${arch}")
  if(arch MATCHES "(.+)ptx")
    list(APPEND flags "-gencode=arch=compute_${CMAKE_MATCH_1},code=compute_${CMAKE_MATCH_1}")
  else()
    list(APPEND flags "-gencode=arch=compute_${source},code=sm_${machine}")
  endif()
endforeach()
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND flags --compress-mode=size)
else()
  list(APPEND flags -Xfatbin=-compress-all)
endif()
if(THRUD_CUDA_FORBID_SPILLS)
  list(APPEND flags -Xptxas=--warn-on-spills,--warning-as-error)
endif()
target_compile_options(thrud_objects PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")

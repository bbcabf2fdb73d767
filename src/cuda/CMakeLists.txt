set(THRUD_CUDA_KERNELS "" CACHE STRING
  "Build attention only for these instances, such as fp6_128;bf16_general. Empty: all")
option(THRUD_CUDA_FORBID_SPILLS "Fail the build if a kernel spills registers" OFF)

# The names in the braces that follow `declaration` in a header, less their prefix.
function(read_names result header declaration prefix)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${header})
  file(READ ${PROJECT_SOURCE_DIR}/${header} text)
  string(REGEX MATCH "${declaration}[^{]*{([^}]*)}" text "${text}")
  string(REGEX MATCHALL "${prefix}[A-Za-z0-9]+" names "${CMAKE_MATCH_1}")
  list(TRANSFORM names REPLACE "^${prefix}" "")
  set(${result} ${names} PARENT_SCOPE)
endfunction()
read_names(formats src/core/formats.h "enum class Format" k)
read_names(dims src/plan/instances.h "HeadShape kPackedLeanShapes" kHead)

# Two files for each format: enough to compile in parallel, and few to parse the headers again.
set(built "")
set(chunks "")
foreach(format IN LISTS formats)
  set(kinds "")
  set(lean_dims "")
  foreach(dim IN ITEMS general ${dims})
    string(TOLOWER "${format}_${dim}" name)
    if(THRUD_CUDA_KERNELS AND NOT name IN_LIST THRUD_CUDA_KERNELS)
      continue()
    elseif(dim STREQUAL general)
      list(APPEND kinds general)
    else()
      list(APPEND kinds lean)
      list(APPEND lean_dims ${dim})
    endif()
  endforeach()
  list(REMOVE_DUPLICATES kinds)
  list(JOIN lean_dims ", " lean_dims)
  if(lean_dims)
    string(APPEND chunks "  add_to_dims<Format::k${format}, ${lean_dims}>(built);\n")
  endif()
  foreach(kind IN LISTS kinds)
    string(TOLOWER "attention_${format}_${kind}.cu" file)
    configure_file(attention/${kind}.cu.in ${file} @ONLY)
    string(APPEND built "add_${kind}_kernels<Format::k${format}>(built);\n")
    target_sources(thrud_objects PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/${file}")
  endforeach()
endforeach()
if(NOT built)
  message(FATAL_ERROR "THRUD_CUDA_KERNELS (${THRUD_CUDA_KERNELS}) names no kernel; try fp6_128")
endif()
configure_file(attention/built_kernels.inc.in built_kernels.inc @ONLY)
configure_file(attention/chunks.cu.in attention_chunks.cu @ONLY)

target_sources(thrud_objects PRIVATE
  "${CMAKE_CURRENT_BINARY_DIR}/attention_chunks.cu"
  attention/attention.cu
  attention/merge_outputs.cu
  attention/value_gain.cu
  cache/append.cu
  cache/expand.cu
  cache/expand_general.cu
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
# No later GPU's code runs on an earlier one, so "120@90" is sm_90's with the choices of sm_120.
set(flags "")
foreach(arch IN LISTS THRUD_CUDA_ARCHS)
  string(REGEX REPLACE "@.*" "" source "${arch}")
  string(REGEX REPLACE ".*@" "" machine "${arch}")
  if(arch MATCHES "(.+)ptx")
    list(APPEND flags "-gencode=arch=compute_${CMAKE_MATCH_1},code=compute_${CMAKE_MATCH_1}")
  elseif(source GREATER machine)
    list(APPEND flags "-gencode=arch=compute_${machine},code=sm_${machine}"
                      -DTHRUD_STANDS_IN_FOR=${source})
  else()
    list(APPEND flags "-gencode=arch=compute_${source},code=sm_${machine}")
  endif()
endforeach()
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND flags --compress-mode=size)
else()
  list(APPEND flags -Xfatbin=-compress-all)
endif()
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  list(APPEND flags -std=c++20)  # These do not know that nvcc has it, and ask for an older one.
endif()
if(THRUD_CUDA_FORBID_SPILLS)
  list(APPEND flags -Xptxas=--warn-on-spills,--warning-as-error)
endif()
target_compile_options(thrud_objects PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")

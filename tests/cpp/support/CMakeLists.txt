add_library(
  thrud_test_support OBJECT
  cache.cpp
  case.cpp
  compare.cpp
  device.cpp
  draw.cpp
  fixture.cpp
  heads.cpp
  main.cpp
  placement.cpp
  scene.cpp
  tensor.cpp)
target_include_directories(thrud_test_support PUBLIC .. ${PROJECT_SOURCE_DIR}/src)
target_compile_features(thrud_test_support PUBLIC cxx_std_20)
target_compile_options(
  thrud_test_support PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:-Wno-missing-field-initializers>")
target_link_libraries(thrud_test_support PUBLIC thrud::thrud GTest::gtest OpenMP::OpenMP_CXX)

if(NOT THRUD_CUDA_ARCHS)
  target_sources(thrud_test_support PRIVATE no_gpu.cpp)
  return()
endif()

set(architectures ${THRUD_CUDA_ARCHS})
list(TRANSFORM architectures REPLACE ".*@|[af]$|ptx$" "")
list(REMOVE_DUPLICATES architectures)
list(TRANSFORM architectures APPEND -real)
target_sources(thrud_test_support PRIVATE gpu.cu)
target_link_libraries(thrud_test_support PUBLIC CUDA::cudart_static)
set_target_properties(thrud_test_support PROPERTIES CUDA_ARCHITECTURES "${architectures}")

cmake_minimum_required(VERSION 3.24)
project(thrud VERSION 0.1.0 LANGUAGES CXX)

set(THRUD_CUDA_ARCHS "$ENV{THRUD_CUDA_ARCHS}" CACHE STRING "CUDA architectures, such as 80;90")
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(thrud_objects OBJECT src/reference/attention.cpp)
target_include_directories(thrud_objects PUBLIC include src)
target_compile_features(thrud_objects PUBLIC cxx_std_20)
target_link_libraries(thrud_objects PUBLIC OpenMP::OpenMP_CXX)
set_target_properties(thrud_objects PROPERTIES
  POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

if(THRUD_CUDA_ARCHS)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
  add_subdirectory(src/cuda)
endif()
add_subdirectory(src/api)
add_subdirectory(src/cpu)

add_library(thrud SHARED)
target_link_libraries(thrud PRIVATE thrud_objects)
target_include_directories(thrud PUBLIC include)

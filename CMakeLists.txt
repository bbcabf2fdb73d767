cmake_minimum_required(VERSION 3.24...4.1)

file(STRINGS include/thrud/thrud.h version_line REGEX "define THRUD_VERSION")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(thrud VERSION ${version} LANGUAGES CXX)

option(THRUD_BUILD_TESTS "Build the tests, which need GoogleTest, and the example" OFF)
if(PROJECT_IS_TOP_LEVEL)
  option(BUILD_SHARED_LIBS "Build a shared library" ON)
endif()
if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The build type" FORCE)
elseif(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  add_compile_options(-O3) # Unoptimised kernels are of no use to a parent that chose no build type.
endif()

set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")

include(cmake/CudaArchitectures.cmake)
if(THRUD_CUDA_ARCHS)
  set(CMAKE_CUDA_ARCHITECTURES OFF) # src/cuda sets its own flags.
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX)

# Each folder of src adds its sources here.
add_library(thrud_objects OBJECT src/reference/attention.cpp src/reference/linear.cpp)
target_include_directories(thrud_objects PRIVATE include src)
target_compile_features(thrud_objects PRIVATE cxx_std_20)
target_link_libraries(thrud_objects PRIVATE OpenMP::OpenMP_CXX)
set_target_properties(
  thrud_objects
  PROPERTIES POSITION_INDEPENDENT_CODE ON
             CXX_VISIBILITY_PRESET hidden
             VISIBILITY_INLINES_HIDDEN ON)
add_subdirectory(src/api)
add_subdirectory(src/cpu)
add_subdirectory(src/plan)

add_library(thrud $<TARGET_OBJECTS:thrud_objects>)
add_library(thrud::thrud ALIAS thrud)
target_include_directories(thrud PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(thrud PRIVATE OpenMP::OpenMP_CXX)
set_target_properties(thrud PROPERTIES THRUD_CUDA_ARCHS "${THRUD_CUDA_ARCHS}"
                                       EXPORT_PROPERTIES THRUD_CUDA_ARCHS)
if(THRUD_CUDA_ARCHS)
  add_subdirectory(src/cuda)
  target_link_libraries(thrud PRIVATE CUDA::cudart_static)
endif()
if(BUILD_SHARED_LIBS)
  # Hidden visibility alone would still export the standard library's templates.
  set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
  target_link_options(thrud PRIVATE LINKER:--version-script=${exports})
  set_target_properties(thrud PROPERTIES LINK_DEPENDS ${exports})
endif()

include(cmake/Install.cmake)

if(THRUD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(examples/c)
  add_subdirectory(tests/cpp)
endif()

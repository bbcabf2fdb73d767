cmake_minimum_required(VERSION 3.24)
project(thrud_example LANGUAGES C)

if(NOT TARGET thrud::thrud)
  find_package(thrud 0.1 REQUIRED)
endif()

add_executable(decode decode.c)
target_link_libraries(decode PRIVATE thrud::thrud m)

get_target_property(architectures thrud::thrud THRUD_CUDA_ARCHS)
if(architectures)
  find_package(CUDAToolkit REQUIRED)
  target_compile_definitions(decode PRIVATE WITH_CUDA)
  target_link_libraries(decode PRIVATE CUDA::cudart_static)
endif()

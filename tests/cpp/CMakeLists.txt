include(${PROJECT_SOURCE_DIR}/cmake/GoogleTest.cmake)
add_subdirectory(support)

# Tests of the C interface. Their work is done in the library and in support/, and they compile
# three times faster without optimisation.
set(interface_tests
    cache_test.cpp
    calibration_test.cpp
    errors_test.cpp
    expand_test.cpp
    general_kernels_test.cpp
    graph_test.cpp
    interface_test.cpp
    invariance_test.cpp
    isolation_test.cpp
    kernels_test.cpp
    layouts_test.cpp
    linear_test.cpp
    masks_test.cpp
    merge_test.cpp
    numerics_test.cpp
    random_test.cpp
    rare_masks_test.cpp
    soak_test.cpp
    workspace_test.cpp)
set_source_files_properties(${interface_tests} PROPERTIES COMPILE_OPTIONS -O0)

# The golden pages are compiled in, so that the tests can be copied to another machine.
file(GLOB golden_pages CONFIGURE_DEPENDS golden/*.page)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${golden_pages})
foreach(page IN LISTS golden_pages)
  cmake_path(GET page STEM name)
  file(READ ${page} hex HEX)
  string(APPEND golden_lookups "  if (name == \"${name}\") return \"${hex}\";\n")
endforeach()
configure_file(golden/pages.cpp.in golden_pages.cpp @ONLY)

add_executable(
  thrud_tests
  ${interface_tests}
  golden_pages.cpp
  packed_bytes_test.cpp
  units/environment_test.cpp
  units/linear_plan_test.cpp
  units/mask_test.cpp
  units/numbers_test.cpp
  units/plan_test.cpp
  units/schedule_test.cpp
  # The library does not export these.
  ${PROJECT_SOURCE_DIR}/src/plan/linear_plan.cpp
  ${PROJECT_SOURCE_DIR}/src/plan/quantised_linear_plan.cpp
  ${PROJECT_SOURCE_DIR}/src/plan/attention_plan.cpp
  ${PROJECT_SOURCE_DIR}/src/plan/platform.cpp)
target_link_libraries(thrud_tests PRIVATE thrud_test_support)
set_target_properties(thrud_tests PROPERTIES BUILD_RPATH_USE_ORIGIN ON)

add_test(NAME cpp COMMAND thrud_tests --gtest_brief=1)
if(THRUD_CUDA_ARCHS AND NOT CMAKE_CROSSCOMPILING)
  add_test(NAME cpp_without_dependent_launch
           COMMAND ${CMAKE_COMMAND} -E env THRUD_DEPENDENT_LAUNCH=0 $<TARGET_FILE:thrud_tests>
                   --gtest_brief=1 --gtest_filter=Graphs.*_fp6*:Linear.*/cuda*)
endif()
foreach(standard 14 17 20)
  add_test(NAME header_in_cpp${standard}
           COMMAND ${CMAKE_CXX_COMPILER} -std=c++${standard} -Wall -Wextra -pedantic -Werror
                   -fsyntax-only -I${PROJECT_SOURCE_DIR}/include
                   ${CMAKE_CURRENT_SOURCE_DIR}/strict_header.cpp)
endforeach()
add_test(NAME example_cpu COMMAND decode)
add_test(NAME example_cuda COMMAND decode cuda)
set_tests_properties(example_cuda PROPERTIES SKIP_RETURN_CODE 77)

# An instruction from a newer set that strays into shared code shows only on an older processor.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  find_program(THRUD_QEMU qemu-x86_64)
  set(every_kernel "Sanitize.*/portable*:Sanitize.*/avx*:Merge.*/portable*:Calibration.Sums*")
  add_test(NAME cpp_without_avx COMMAND ${THRUD_QEMU} -cpu Nehalem $<TARGET_FILE:thrud_tests>
                                        --gtest_brief=1 --gtest_filter=${every_kernel}-*cuda*)
  add_test(NAME example_without_avx COMMAND ${THRUD_QEMU} -cpu Nehalem $<TARGET_FILE:decode>)
  add_test(NAME example_without_avx512 COMMAND ${THRUD_QEMU} -cpu Haswell $<TARGET_FILE:decode>)
  if(NOT THRUD_QEMU OR CMAKE_CXX_FLAGS MATCHES sanitize)
    set_tests_properties(cpp_without_avx example_without_avx example_without_avx512
                         PROPERTIES DISABLED ON)
  endif()
endif()

# Spinning threads would starve each other, since tests ask for more of them than there are cores.
get_directory_property(tests TESTS)
set_tests_properties(${tests} PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)

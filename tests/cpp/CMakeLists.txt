find_package(GTest)
if(NOT GTest_FOUND)
  message(FATAL_ERROR "The tests need GoogleTest: install libgtest-dev (Debian, Ubuntu), "
                      "gtest-devel (Fedora) or gtest (conda-forge).")
endif()

add_subdirectory(support)

# Tests of the C interface. Their work is done in the library and in support/, and they compile
# three times faster without optimisation.
set(interface_tests
    cache_test.cpp
    calibration_test.cpp
    errors_test.cpp
    graph_test.cpp
    interface_test.cpp
    invariance_test.cpp
    isolation_test.cpp
    kernels_test.cpp
    layouts_test.cpp
    masks_test.cpp
    merge_test.cpp
    numerics_test.cpp
    random_test.cpp
    workspace_test.cpp)
set_source_files_properties(${interface_tests} PROPERTIES COMPILE_OPTIONS -O0)

add_executable(
  thrud_tests
  ${interface_tests}
  units/mask_test.cpp
  units/numbers_test.cpp
  units/plan_test.cpp
  units/schedule_test.cpp
  # The library does not export these.
  ${PROJECT_SOURCE_DIR}/src/api/plan.cpp
  ${PROJECT_SOURCE_DIR}/src/platform/platform.cpp)
target_link_libraries(thrud_tests PRIVATE thrud_test_support)
set_target_properties(thrud_tests PROPERTIES BUILD_RPATH_USE_ORIGIN ON)

add_test(NAME cpp COMMAND thrud_tests --gtest_brief=1)
set_tests_properties(cpp PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)

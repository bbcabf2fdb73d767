if(SKBUILD AND PROJECT_IS_TOP_LEVEL)
  install(TARGETS thrud LIBRARY DESTINATION thrud/lib)
  install(DIRECTORY include/thrud DESTINATION thrud/include)
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/thrud)
get_target_property(library_type thrud TYPE)
configure_file(cmake/thrud-config.cmake.in thrud-config.cmake @ONLY)

# Each release keeps the interface of those before it.
write_basic_package_version_file(thrud-config-version.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS thrud EXPORT thrud-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/thrud TYPE INCLUDE)
install(EXPORT thrud-targets NAMESPACE thrud:: DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/thrud-config.cmake
              ${PROJECT_BINARY_DIR}/thrud-config-version.cmake DESTINATION ${package_folder})

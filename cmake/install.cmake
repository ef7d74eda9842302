# What `cmake --install` gives C++ programs: the library, its headers, and the files for find_package(tilewise).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tilewise)

install(TARGETS tilewise EXPORT tilewise-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/tilewise TYPE INCLUDE)
install(EXPORT tilewise-targets NAMESPACE tilewise:: DESTINATION ${package_folder})

configure_file(cmake/tilewise-config.cmake.in tilewise-config.cmake @ONLY)
write_basic_package_version_file(tilewise-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/tilewise-config.cmake ${PROJECT_BINARY_DIR}/tilewise-config-version.cmake
  DESTINATION ${package_folder})

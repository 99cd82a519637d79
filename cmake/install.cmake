include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/towline)
write_basic_package_version_file(towline-config-version.cmake COMPATIBILITY SameMajorVersion)
configure_file(cmake/towline-config.cmake.in towline-config.cmake @ONLY)

install(TARGETS towline towline_job EXPORT towline-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/towline TYPE INCLUDE)
install(EXPORT towline-targets NAMESPACE towline:: DESTINATION ${package_dir})
install(FILES cmake/dependencies.cmake ${PROJECT_BINARY_DIR}/towline-config.cmake
              ${PROJECT_BINARY_DIR}/towline-config-version.cmake DESTINATION ${package_dir})

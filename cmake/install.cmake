include(CMakePackageConfigHelpers)

install(DIRECTORY include/towline TYPE INCLUDE)
install(FILES README.md CHANGELOG.md TYPE DOC)
install(DIRECTORY docs examples TYPE DOC)
add_custom_target(installables)
add_dependencies(installables towline towline_job)
if(TOWLINE_BUILD_CLI)
  add_dependencies(installables towline_cli)
  install(TARGETS towline_cli)
endif()
if(TOWLINE_BUILD_PROVIDER)
  add_dependencies(installables towline_provider)
  # Where libfabric looks, if the two have one prefix.
  file(RELATIVE_PATH providers ${towline_libfabric_PREFIX} ${towline_libfabric_LIBDIR}/libfabric)
  install(TARGETS towline_provider DESTINATION ${providers})
endif()

# For find_package. The static libraries are a set apart, since only they need other packages.
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/towline)
foreach(kind "" _static)
  install(TARGETS towline${kind} towline_job${kind} EXPORT towline${kind}-targets
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT towline${kind}-targets NAMESPACE towline:: DESTINATION ${package_dir})
endforeach()
# A program that was written for an earlier major version still compiles.
write_basic_package_version_file(towline-config-version.cmake COMPATIBILITY AnyNewerVersion)
configure_file(cmake/towline-config.cmake.in towline-config.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/towline-config.cmake
              ${PROJECT_BINARY_DIR}/towline-config-version.cmake DESTINATION ${package_dir})

# For pkg-config.
function(install_pc_file name libraries)
  list(JOIN ARGN " " requires)
  file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(cmake/towline.pc.in ${name}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${name}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
endfunction()
install_pc_file(towline -ltowline)
install_pc_file(towline-job -ltowline-job towline)
install_pc_file(towline-static "-l:libtowline.a -lstdc++ -lm" absl_btree absl_flat_hash_map absl_str_format libuv openssl)
install_pc_file(towline-job-static -l:libtowline-job.a towline-static ${towline_pmix_modules})

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The Towline project")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION "Libraries, headers, the towline program and the libfabric provider.")
set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# CPack would write this file itself, but warns that the provider has no soname.
file(CONFIGURE OUTPUT shlibs CONTENT "libtowline @towline_soversion@ towline (>= @PROJECT_VERSION@)
libtowline-job @towline_soversion@ towline (>= @PROJECT_VERSION@)\n")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${PROJECT_BINARY_DIR}/shlibs)
if(TOWLINE_WITH_RDMA) # Loaded at run time, if they are there.
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libibverbs1, ibverbs-providers, librdmacm1")
endif()
# To link the static libraries.
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libabsl-dev, libuv1-dev, libssl-dev, libpmix-dev")
include(CPack)

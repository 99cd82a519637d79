# What the libraries link. towline-config.cmake.in finds the same for the static ones.
find_package(Threads REQUIRED)
if(NOT TARGET absl::strings) # An enclosing project may bring its own.
  find_package(absl CONFIG REQUIRED)
endif()
find_package(OpenSSL 3 REQUIRED)
find_package(PkgConfig REQUIRED)
set(towline_libuv_modules libuv)
if(TOWLINE_WITH_PMIX)
  set(towline_pmix_modules pmix)
endif()
foreach(group towline_libuv towline_pmix)
  if(${group}_modules)
    pkg_check_modules(${group} REQUIRED QUIET IMPORTED_TARGET ${${group}_modules})
  endif()
endforeach()

# Only for its headers: the libraries are loaded at run time.
if(TOWLINE_WITH_RDMA)
  pkg_check_modules(towline_rdma REQUIRED QUIET libibverbs libmlx5 librdmacm)
endif()

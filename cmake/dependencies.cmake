# What the library links. The installed package reads this file too.
find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(towline_libuv REQUIRED QUIET IMPORTED_TARGET libuv)
pkg_check_modules(towline_rdma REQUIRED QUIET IMPORTED_TARGET libibverbs libmlx5 librdmacm)
if(TOWLINE_WITH_PMIX)
  pkg_check_modules(towline_pmix REQUIRED QUIET IMPORTED_TARGET pmix)
endif()

cmake_minimum_required(VERSION 3.25)
project(
  towline
  VERSION 0.1.0
  DESCRIPTION "Point-to-point transport that always says what happened"
  LANGUAGES CXX)

option(BUILD_TESTING "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(TOWLINE_BUILD_CLI "Build the towline program" ${PROJECT_IS_TOP_LEVEL})
option(TOWLINE_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(TOWLINE_BUILD_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(TOWLINE_BUILD_PROVIDER "Build the libfabric provider" ${PROJECT_IS_TOP_LEVEL})
option(TOWLINE_WITH_PMIX "Let jobs start under mpirun and srun" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(GNUInstallDirs)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
add_compile_options(-Wall -Wextra -Wpedantic -Wconversion -Wold-style-cast -Wimplicit-fallthrough)
# GCC takes a source file in a unity build for a header.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
# GCC 12's library uses what it has itself deprecated.
add_compile_options($<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>)

include(cmake/dependencies.cmake)
add_subdirectory(src)
include(cmake/install.cmake)

if(TOWLINE_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(TOWLINE_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
if(PROJECT_IS_TOP_LEVEL AND BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
endif()

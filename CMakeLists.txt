cmake_minimum_required(VERSION 3.25)
project(
  towline
  VERSION 2.0.0
  DESCRIPTION "Point-to-point transport that always says what happened"
  LANGUAGES CXX)

option(TOWLINE_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(TOWLINE_BUILD_CLI "Build the towline program" ${PROJECT_IS_TOP_LEVEL})
option(TOWLINE_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(TOWLINE_BUILD_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(TOWLINE_BUILD_PROVIDER "Build the libfabric provider" ${PROJECT_IS_TOP_LEVEL})
option(TOWLINE_BUILD_PYTHON "Build the module of the Python package" OFF)
option(TOWLINE_WITH_PMIX "Let jobs start under mpirun and srun" ${PROJECT_IS_TOP_LEVEL})
option(TOWLINE_WITH_RDMA "Build RC, UD and DC, which need rdma-core" ON)
find_path(TOWLINE_CUDA_INCLUDE_DIR cuda.h DOC "Where cuda.h is, of CUDA 12.8 or later"
          HINTS ENV CUDA_HOME ENV CUDA_PATH ENV CONDA_PREFIX PATHS /usr/local/cuda
          PATH_SUFFIXES include targets/x86_64-linux/include targets/sbsa-linux/include)
set(has_cuda_header OFF)
if(EXISTS ${TOWLINE_CUDA_INCLUDE_DIR}/cuda.h)
  file(STRINGS ${TOWLINE_CUDA_INCLUDE_DIR}/cuda.h recent REGEX "CUmemcpyAttributes" LIMIT_COUNT 1)
  string(COMPARE NOTEQUAL "${recent}" "" has_cuda_header)
endif()
option(TOWLINE_WITH_CUDA "Take buffers in GPU memory, which needs cuda.h" ${has_cuda_header})
option(TOWLINE_INSTALL "Make the rules to install and to package" ${PROJECT_IS_TOP_LEVEL})
if(TOWLINE_BUILD_TESTS AND NOT TOWLINE_WITH_RDMA)
  message(FATAL_ERROR "The tests need rdma-core: add -DTOWLINE_BUILD_TESTS=OFF")
endif()
if(TOWLINE_BUILD_TESTS AND NOT TOWLINE_WITH_CUDA)
  message(STATUS "The tests need cuda.h, and are left out. scripts/test fetches it.")
  set(TOWLINE_BUILD_TESTS OFF)
endif()

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(GNUInstallDirs)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_compile_options(-Wall -Wextra -Wpedantic -Wconversion -Wold-style-cast -Wimplicit-fallthrough)
# GCC takes a source file in a unity build for a header.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
# It also takes the members of an intrusive list on the stack for dangling pointers.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-dangling-pointer>)
# GCC 12's library uses what it has itself deprecated.
add_compile_options($<$<CXX_COMPILER_ID:Clang>:-Wno-deprecated-declarations>)

include(cmake/dependencies.cmake)
include(cmake/libraries.cmake)
add_subdirectory(src)
if(TOWLINE_INSTALL)
  include(cmake/install.cmake)
endif()

if(TOWLINE_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(TOWLINE_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(TOWLINE_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
if(TOWLINE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS core/*.cc transport/*.cc)
file(GLOB_RECURSE rdma_sources CONFIGURE_DEPENDS transport/ib_*/*.cc)
list(REMOVE_ITEM sources ${rdma_sources})

file(GLOB c_sources CONFIGURE_DEPENDS c/*.cc)
list(FILTER c_sources EXCLUDE REGEX "/job.cc$")

towline_add_libraries(towline towline ${sources} gpu/built_in.cc)
# An object library of its own keeps its names out of the core's batches in a unity build.
add_library(towline_c OBJECT ${c_sources})
target_include_directories(towline_c PRIVATE . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(towline_c PRIVATE absl::inlined_vector)
set_target_properties(towline_c PROPERTIES POSITION_INDEPENDENT_CODE ON)
foreach(library towline towline_static)
  target_sources(${library} PRIVATE $<TARGET_OBJECTS:towline_c>)
endforeach()
set_source_files_properties(core/handles/worker.cc PROPERTIES COMPILE_DEFINITIONS
                                                              TOWLINE_VERSION="${PROJECT_VERSION}")
# Loading two fields as one vector stalls if they have just been stored apart, as most have.
target_compile_options(towline_static PRIVATE -fno-tree-slp-vectorize)
# GCC takes the one lane or clock that a file can see for the likely one, and tests for it first.
target_compile_options(towline_static PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-devirtualize-speculatively>)
# Where it guesses that code is rare it clears small objects by `rep stos`, which takes 10 ns.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(towline_static
                         PRIVATE $<$<AND:$<CXX_COMPILER_ID:GNU>,$<CONFIG:Release>>:-mstringop-strategy=libcall>)
endif()

set(private_dependencies
    absl::any_invocable absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::function_ref
    absl::hash absl::inlined_vector absl::str_format absl::strings OpenSSL::SSL PkgConfig::towline_libuv Threads::Threads
    ${CMAKE_DL_LIBS})

if(TOWLINE_WITH_RDMA)
  target_sources(towline_static PRIVATE ${rdma_sources})
  target_compile_definitions(towline_static PRIVATE TOWLINE_WITH_RDMA)
  target_include_directories(towline_static SYSTEM PRIVATE ${towline_rdma_INCLUDE_DIRS})
endif()
if(TOWLINE_WITH_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS gpu/cuda/*.cc)
  target_sources(towline_static PRIVATE ${cuda_sources})
  target_compile_definitions(towline_static PRIVATE TOWLINE_WITH_CUDA)
  target_include_directories(towline_static SYSTEM PRIVATE ${TOWLINE_CUDA_INCLUDE_DIR})
endif()

target_link_libraries(towline PRIVATE ${private_dependencies})
target_link_libraries(towline_static PRIVATE ${private_dependencies})

# For tests and benchmarks of the parts.
add_library(towline_internal INTERFACE)
target_include_directories(towline_internal INTERFACE .)
target_include_directories(towline_internal SYSTEM INTERFACE ${towline_rdma_INCLUDE_DIRS})
target_link_libraries(towline_internal INTERFACE towline_static ${private_dependencies})

add_subdirectory(job)
if(TOWLINE_BUILD_PROVIDER)
  add_subdirectory(provider)
endif()
if(TOWLINE_BUILD_CLI)
  add_subdirectory(cli)
endif()

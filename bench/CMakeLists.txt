find_package(benchmark CONFIG REQUIRED)

add_executable(floor floor/main.cc floor/memory.cc floor/sockets.cc)

add_executable(overlap overlap.cc)
target_link_libraries(overlap PRIVATE towline::towline)

foreach(program cuda_copy cuda_pages)
  add_executable(${program} ${program}.cc ../src/cli/cuda_memory.cc)
  target_include_directories(${program} PRIVATE ../src)
  target_link_libraries(${program} PRIVATE towline::towline_static ${CMAKE_DL_LIBS})
endforeach()

add_executable(parts framing.cc matching.cc pools.cc ud_engine.cc worker.cc)
target_link_libraries(parts PRIVATE towline_internal benchmark::benchmark_main)

# On the tests' model of a device.
if(TOWLINE_BUILD_TESTS)
  add_executable(rdma_parts rdma.cc)
  target_link_libraries(rdma_parts PRIVATE test_support benchmark::benchmark_main)
  add_executable(modelled modelled.cc)
  target_link_libraries(modelled PRIVATE test_support)
  add_executable(ping_pong ping_pong.cc)
  target_link_libraries(ping_pong PRIVATE test_support)
  # So that bench/instructions can tell its lines from those of the public headers.
  target_compile_options(ping_pong PRIVATE -g1)
endif()

find_package(benchmark CONFIG REQUIRED)

add_executable(floor floor.cc)

add_executable(parts framing.cc matching.cc pools.cc worker.cc)
target_link_libraries(parts PRIVATE towline_internal benchmark::benchmark_main)

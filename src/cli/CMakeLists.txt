find_package(CLI11 CONFIG REQUIRED)

add_executable(
  towline_cli
  check/check.cc
  check/diagnosis.cc
  check/remote.cc
  check/trial.cc
  cuda_memory.cc
  graph/heat_map.cc
  graph/local.cc
  graph/map.cc
  graph/measure.cc
  graph/peers.cc
  graph/rank.cc
  graph/report.cc
  info.cc
  main.cc
  output.cc
  perf_client.cc
  perf_run.cc
  perf_server.cc)
set_target_properties(towline_cli PROPERTIES OUTPUT_NAME towline)
target_include_directories(towline_cli PRIVATE ..)
target_link_libraries(towline_cli PRIVATE towline::job_static CLI11::CLI11 absl::cleanup
                                          absl::str_format absl::strings ${CMAKE_DL_LIBS})

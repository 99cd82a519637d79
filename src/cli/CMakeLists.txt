find_package(CLI11 CONFIG REQUIRED)

add_executable(towline_cli info.cc main.cc output.cc perf_client.cc perf_run.cc perf_server.cc)
set_target_properties(towline_cli PROPERTIES OUTPUT_NAME towline)
target_include_directories(towline_cli PRIVATE ..)
target_link_libraries(towline_cli PRIVATE towline::towline CLI11::CLI11 absl::cleanup
                                          absl::str_format absl::strings)
install(TARGETS towline_cli)

# Also a project of its own, against the installed package.
cmake_minimum_required(VERSION 3.25)
project(towline_examples LANGUAGES CXX)
if(PROJECT_IS_TOP_LEVEL)
  find_package(towline 2.0 REQUIRED)
endif()

foreach(example hello copy_file tensor_rpc kv_cache event_loop rpc_server)
  add_executable(${example} ${example}.cc)
  target_link_libraries(${example} PRIVATE towline::towline)
endforeach()

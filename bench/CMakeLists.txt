add_executable(floor floor.cc)

foreach(example hello copy_file)
  add_executable(${example} ${example}.cc)
  target_link_libraries(${example} PRIVATE towline::towline)
endforeach()

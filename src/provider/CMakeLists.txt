pkg_check_modules(towline_libfabric REQUIRED QUIET IMPORTED_TARGET libfabric>=1.17)

add_library(
  towline_provider MODULE
  access_calls.cc
  accesses.cc
  address_vector.cc
  atomics.cc
  completion_queue.cc
  completions.cc
  counter.cc
  domain.cc
  endpoint.cc
  errors.cc
  event_queue.cc
  fabric.cc
  info.cc
  memory_region.cc
  multi_receives.cc
  name_service.cc
  operations.cc
  peers.cc
  responder.cc
  service_name.cc
  transfer_calls.cc
  transfers.cc
  wait_object.cc)
set_target_properties(
  towline_provider PROPERTIES OUTPUT_NAME towline-fi CXX_VISIBILITY_PRESET hidden UNITY_BUILD_BATCH_SIZE 0
                              LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/libfabric)
target_include_directories(towline_provider PRIVATE ..)
target_compile_definitions(
  towline_provider PRIVATE "TOWLINE_FI_VERSION=FI_VERSION(${PROJECT_VERSION_MAJOR},${PROJECT_VERSION_MINOR})")
# libfabric's structures are filled in by name, and the rest is meant to be zero.
target_compile_options(towline_provider PRIVATE -Wno-missing-field-initializers)
# libfabric unloads its providers at exit, when a worker's threads may still run.
target_link_options(towline_provider PRIVATE LINKER:-z,nodelete LINKER:--exclude-libs,ALL)
target_link_libraries(
  towline_provider PRIVATE towline::towline_static PkgConfig::towline_libfabric absl::inlined_vector)

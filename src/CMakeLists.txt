add_library(
  towline
  core/base/event_loop.cc
  core/base/log.cc
  core/base/settings.cc
  core/base/status.cc
  core/base/text.cc
  core/base/timer.cc
  core/endpoint/address_format.cc
  core/endpoint/channel.cc
  core/endpoint/credits.cc
  core/endpoint/dialer.cc
  core/endpoint/greeting.cc
  core/endpoint/handshake.cc
  core/endpoint/self_lane.cc
  core/handles/address.cc
  core/handles/endpoint.cc
  core/handles/handles.cc
  core/handles/listener.cc
  core/handles/message.cc
  core/handles/request.cc
  core/handles/worker.cc
  core/protocol/endpoint_core.cc
  core/protocol/matching.cc
  core/protocol/operation.cc
  core/protocol/receive.cc
  core/protocol/receiver.cc
  core/protocol/sender.cc
  core/worker/caller.cc
  core/worker/directory.cc
  core/worker/engine.cc
  core/worker/listener_core.cc
  core/worker/worker_core.cc
  transport/built_in.cc
  transport/tcp/frame_reader.cc
  transport/tcp/frame_writer.cc
  transport/tcp/interfaces.cc
  transport/tcp/lane_set.cc
  transport/tcp/socket.cc
  transport/tcp/socket_address.cc
  transport/tcp/tcp_acceptor.cc
  transport/tcp/tcp_lane.cc
  transport/tcp/tcp_transport.cc)
add_library(towline::towline ALIAS towline)

target_compile_features(towline PUBLIC cxx_std_20)
target_include_directories(towline PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE .)
set_source_files_properties(core/handles/worker.cc PROPERTIES COMPILE_DEFINITIONS
                                                              TOWLINE_VERSION="${PROJECT_VERSION}")
set_target_properties(towline PROPERTIES POSITION_INDEPENDENT_CODE ON)
# Position-independent code would otherwise not inline its own functions.
target_compile_options(towline PRIVATE -fno-semantic-interposition)

set(private_dependencies
    absl::any_invocable absl::cleanup absl::flat_hash_map absl::node_hash_map absl::str_format
    absl::strings PkgConfig::towline_libuv Threads::Threads)
target_link_libraries(towline PRIVATE ${private_dependencies})

# For tests and benchmarks of the parts.
add_library(towline_internal INTERFACE)
target_include_directories(towline_internal INTERFACE .)
target_link_libraries(towline_internal INTERFACE towline ${private_dependencies})

if(TOWLINE_BUILD_CLI)
  add_subdirectory(cli)
endif()

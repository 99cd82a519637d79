towline_add_libraries(
  towline
  towline
  core/base/event_loop.cc
  core/base/log.cc
  core/base/settings.cc
  core/base/status.cc
  core/base/text.cc
  core/base/timer.cc
  core/endpoint/address_format.cc
  core/endpoint/channel.cc
  core/endpoint/choice.cc
  core/endpoint/credits.cc
  core/endpoint/dialer.cc
  core/endpoint/greeting.cc
  core/endpoint/handshake.cc
  core/endpoint/key_format.cc
  core/endpoint/self_lane.cc
  core/handles/address.cc
  core/handles/endpoint.cc
  core/handles/handles.cc
  core/handles/listener.cc
  core/handles/message.cc
  core/handles/region.cc
  core/handles/request.cc
  core/handles/worker.cc
  core/lane/execution.cc
  core/protocol/access.cc
  core/protocol/endpoint_core.cc
  core/protocol/matching.cc
  core/protocol/one_sided.cc
  core/protocol/operation.cc
  core/protocol/receive.cc
  core/protocol/receiver.cc
  core/protocol/regions.cc
  core/protocol/requester.cc
  core/protocol/responder.cc
  core/protocol/sender.cc
  core/worker/caller.cc
  core/worker/directory.cc
  core/worker/engine.cc
  core/worker/listener_core.cc
  core/worker/platform.cc
  core/worker/worker_core.cc
  transport/built_in.cc
  transport/ip/socket_address.cc
  transport/shm/arena.cc
  transport/shm/bell.cc
  transport/shm/hub.cc
  transport/shm/mapped_access.cc
  transport/shm/mapping.cc
  transport/shm/piece_copier.cc
  transport/shm/ring.cc
  transport/shm/shm_lane.cc
  transport/shm/shm_transport.cc
  transport/sockets/accept_loop.cc
  transport/stream/frame_reader.cc
  transport/stream/frame_writer.cc
  transport/tcp/interfaces.cc
  transport/tcp/lane_set.cc
  transport/tcp/socket.cc
  transport/tcp/tcp_acceptor.cc
  transport/tcp/tcp_lane.cc
  transport/tcp/tcp_transport.cc)
set_source_files_properties(core/handles/worker.cc PROPERTIES COMPILE_DEFINITIONS
                                                              TOWLINE_VERSION="${PROJECT_VERSION}")
# Loading two fields as one vector stalls if they have just been stored apart, as most have.
target_compile_options(towline_static PRIVATE -fno-tree-slp-vectorize)

set(private_dependencies
    absl::any_invocable absl::btree absl::cleanup absl::flat_hash_map absl::flat_hash_set absl::node_hash_map
    absl::str_format absl::strings PkgConfig::towline_libuv Threads::Threads)

if(TOWLINE_WITH_RDMA)
  target_sources(
    towline_static
    PRIVATE transport/ib_common/adapter.cc
            transport/ib_common/agent.cc
            transport/ib_common/bulk_queue.cc
            transport/ib_common/cm_meeting.cc
            transport/ib_common/completion_queue.cc
            transport/ib_common/connected_pair.cc
            transport/ib_common/datagram_queue.cc
            transport/ib_common/device.cc
            transport/ib_common/liveness.cc
            transport/ib_common/memory.cc
            transport/ib_common/paths.cc
            transport/ib_common/port.cc
            transport/ib_common/receive_queue.cc
            transport/ib_common/services.cc
            transport/ib_common/setup_channel.cc
            transport/ib_common/sideline.cc
            transport/ib_common/slots.cc
            transport/ib_common/verbs.cc
            transport/ib_dc/connector.cc
            transport/ib_dc/credit.cc
            transport/ib_dc/dc_lane.cc
            transport/ib_dc/dc_transport.cc
            transport/ib_dc/hub.cc
            transport/ib_dc/initiator_pool.cc
            transport/ib_dc/mlx5/mlx5_back_end.cc
            transport/ib_dc/mlx5/self_test.cc
            transport/ib_dc/outflow.cc
            transport/ib_dc/rc/attacher.cc
            transport/ib_dc/rc/rc_back_end.cc
            transport/ib_dc/rc/targets.cc
            transport/ib_dc/resources.cc
            transport/ib_rc/connector.cc
            transport/ib_rc/hub.cc
            transport/ib_rc/initiator.cc
            transport/ib_rc/message_queue.cc
            transport/ib_rc/rc_lane.cc
            transport/ib_rc/rc_transport.cc
            transport/ib_rc/resources.cc
            transport/ib_ud/engine/connection.cc
            transport/ib_ud/engine/dispatch.cc
            transport/ib_ud/engine/inbound.cc
            transport/ib_ud/engine/outbound.cc
            transport/ib_ud/hub.cc
            transport/ib_ud/sentry.cc
            transport/ib_ud/ud_lane.cc
            transport/ib_ud/ud_transport.cc)
  target_compile_definitions(towline_static PRIVATE TOWLINE_WITH_RDMA)
  list(APPEND private_dependencies PkgConfig::towline_rdma)
endif()

target_link_libraries(towline PRIVATE ${private_dependencies})
target_link_libraries(towline_static PRIVATE ${private_dependencies})

# For tests and benchmarks of the parts.
add_library(towline_internal INTERFACE)
target_include_directories(towline_internal INTERFACE .)
target_link_libraries(towline_internal INTERFACE towline_static ${private_dependencies})

add_subdirectory(job)
if(TOWLINE_BUILD_PROVIDER)
  add_subdirectory(provider)
endif()
if(TOWLINE_BUILD_CLI)
  add_subdirectory(cli)
endif()

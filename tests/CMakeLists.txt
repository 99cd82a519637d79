find_package(GTest CONFIG REQUIRED)
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

# GoogleTest's macros end in an if statement of their own, and take long to optimise.
add_compile_options(-Wno-dangling-else $<$<CONFIG:Release>:-O1>)

add_library(
  test_support OBJECT
  support/buffers.cc
  support/checks.cc
  support/memory_network.cc
  support/process.cc
  support/random.cc
  support/sleeping_peer.cc
  support/testbed.cc
  verbs_model/attributes.cc
  verbs_model/control_path.cc
  verbs_model/data_path.cc
  verbs_model/fabric.cc
  verbs_model/mlx5.cc)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC towline_internal GTest::gtest)
target_precompile_headers(test_support PRIVATE support/testbed.h)

file(STRINGS verbs_model/control_path.cc modelled_calls REGEX "^TOWLINE_WRAP")
list(TRANSFORM modelled_calls REPLACE "^TOWLINE_WRAP\\(([a-z0-9_]+),.*" "LINKER:--wrap=\\1")
target_link_options(test_support INTERFACE ${modelled_calls})
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS verbs_model/control_path.cc)

add_library(test_main OBJECT support/main.cc)
target_link_libraries(test_main PRIVATE GTest::gtest)

# Never built. scripts/lint reads this in place of the programs, and so reads their headers once.
add_library(all_tests OBJECT EXCLUDE_FROM_ALL)
target_link_libraries(all_tests PRIVATE test_support)

function(add_test_program name)
  target_sources(all_tests PRIVATE ${ARGN})
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_main test_support)
  target_precompile_headers(${name} REUSE_FROM test_support)
endfunction()

# scripts/test builds the target for_LABEL, and runs the suites that have that label.
foreach(label quick asan tsan release long rdma rdma_long rc_lossy ud_lossy dc_lossy rdma_asan rdma_tsan)
  add_custom_target(for_${label})
endforeach()

function(label_suite name programs)
  set_tests_properties(${name} PROPERTIES LABELS "${ARGN}" TIMEOUT 900)
  foreach(label ${ARGN})
    add_dependencies(for_${label} ${programs})
  endforeach()
endfunction()

# The tests of one program that match a filter. It fails if none of them ran.
function(add_suite name program filter)
  add_test(NAME ${name} COMMAND ${program} --gtest_filter=${filter})
  label_suite(${name} ${program} ${ARGN})
endfunction()

function(add_python_suite name tests)
  add_test(NAME ${name} COMMAND Python3::Interpreter -B -m unittest ${tests}
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/programs)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT TOWLINE_BUILD_DIR=${PROJECT_BINARY_DIR})
  label_suite(${name} "towline_cli;hello;copy_file" ${ARGN})
endfunction()

add_test_program(
  conformance_test
  conformance/active_message_test.cc
  conformance/address_test.cc
  conformance/atomic_test.cc
  conformance/budget_test.cc
  conformance/cancel_test.cc
  conformance/close_test.cc
  conformance/failure_test.cc
  conformance/hello_test.cc
  conformance/listener_test.cc
  conformance/one_sided_test.cc
  conformance/process_test.cc
  conformance/random_traffic_test.cc
  conformance/request_test.cc
  conformance/tagged_test.cc)
add_test_program(waiting_test conformance/waiting_test.cc)
add_test_program(allocation_test conformance/allocation_test.cc)
add_test_program(scale_test conformance/scale_test.cc)
add_test_program(
  regression_test regression/allgather_test.cc regression/crossed_connects_test.cc
  regression/new_mac_test.cc regression/peers_leave_test.cc regression/refused_read_test.cc
  regression/silent_link_test.cc regression/ud_handshake_test.cc)
add_test_program(job_test job/job_test.cc regression/address_exchange_test.cc)
target_link_libraries(job_test PRIVATE towline::job_static)
add_test_program(rc_test rc/choice_test.cc rc/data_path_test.cc rc/host_test.cc rc/raw_verbs_test.cc
                 rc/setup_test.cc)
add_test_program(ud_test ud/datagram_path_test.cc ud/dispatch_test.cc ud/explore_test.cc
                 ud/fault_test.cc ud/host.cc ud/transfer_test.cc ud/world.cc)
add_test_program(dc_test dc/all_to_all_test.cc dc/attach_test.cc dc/back_end_test.cc
                 dc/credit_test.cc dc/pool_test.cc)
add_test_program(shm_test mixed/mixing_test.cc shm/lane_test.cc shm/region_test.cc shm/ring_test.cc)
add_test_program(simulation_test simulation/reset_test.cc simulation/timeout_test.cc)
add_library(fixed_system OBJECT support/fixed_system.cc)
target_include_directories(fixed_system PRIVATE .)
target_link_options(fixed_system INTERFACE LINKER:--wrap=getentropy
                    LINKER:--wrap=_ZNSt6chrono3_V212steady_clock3nowEv)
add_test_program(
  whole_stack_test
  simulation/accesses.cc
  simulation/faults.cc
  simulation/ledger.cc
  simulation/messages.cc
  simulation/process.cc
  simulation/scenario.cc
  simulation/simulation.cc
  simulation/whole_stack_test.cc
  simulation/world.cc)
target_link_libraries(whole_stack_test PRIVATE fixed_system)

add_library(fuzz_targets OBJECT fuzz/handshake.cc fuzz/names.cc fuzz/packets.cc fuzz/parsers.cc
                                fuzz/peer.cc)
target_link_libraries(fuzz_targets PRIVATE test_support)
target_precompile_headers(fuzz_targets REUSE_FROM test_support)
add_test_program(corpus_test fuzz/replay_test.cc)
target_link_libraries(corpus_test PRIVATE fuzz_targets fixed_system)
foreach(reader corpus_test all_tests)
  target_compile_definitions(${reader} PRIVATE TOWLINE_CORPUS_DIR="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/corpus")
endforeach()
# Only the preset of that name can link it.
add_executable(fuzzer EXCLUDE_FROM_ALL fuzz/libfuzzer_main.cc)
target_link_libraries(fuzzer PRIVATE fuzz_targets fixed_system test_support)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)

add_test_program(soak_test soak/soak_test.cc soak/talker.cc)
add_test_program(tcp_test tcp/bad_peer_test.cc tcp/handshake_test.cc tcp/host_port_test.cc
                 tcp/namespace_test.cc tcp/raw_peer.cc)
add_test_program(unit_test unit/address_format_test.cc unit/callback_test.cc unit/key_format_test.cc
                 unit/golden_test.cc unit/matching_test.cc unit/packet_credit_test.cc
                 unit/settings_test.cc unit/timer_test.cc)

# The model is slow under a sanitizer, so its variants and its exhaustive tests take the release build.
set(exhaustive "*.EveryWay*:AllToAll.*:DcCredit.*:Transfers.*")

add_suite(conformance.memory conformance_test */memory asan)
foreach(transport tcp shm)
  add_suite(conformance.${transport} conformance_test */${transport} quick asan long)
  add_suite(waiting.${transport} waiting_test */${transport} asan tsan)
  add_suite(regression.${transport} regression_test */${transport} asan release)
  add_suite(allocation.${transport} allocation_test */${transport} release)
  add_suite(scale.${transport} scale_test */${transport} long)
  set_tests_properties(scale.${transport} PROPERTIES RESOURCE_LOCK memory)
endforeach()
add_suite(conformance.mixed conformance_test */rc_mixed_model quick)
foreach(transport rc_model ud_rough_model dc_model)
  add_suite(conformance.${transport} conformance_test */${transport} asan)
  add_suite(regression.${transport} regression_test */${transport}-Large*:${exhaustive} asan)
  add_suite(scale.${transport} scale_test */${transport} long)
  set_tests_properties(scale.${transport} PROPERTIES RESOURCE_LOCK memory)
endforeach()
foreach(transport ud_model dc_mlx5_model dc_lean_mlx5_model dc_lean_rough_model rc_mixed_model dc_mixed_mlx5_model)
  add_suite(conformance.${transport} conformance_test */${transport} release)
  add_suite(regression.${transport} regression_test */${transport}-Large* release)
endforeach()
add_suite(conformance.shm_mixed conformance_test */shm_mixed release)
add_suite(rc.rc_model rc_test */rc_model asan)
add_suite(regression.large regression_test LargeAllgather.* release)
add_suite(ud ud_test -*/faults_2:*/faults_3:${exhaustive} asan)
add_suite(ud.exhaustive ud_test */faults_2:${exhaustive} release)
add_suite(ud.explore_deeper ud_test */faults_3-*Restarts* long)
add_suite(dc dc_test */*model-Large*:${exhaustive} asan)
add_suite(dc.exhaustive dc_test ${exhaustive} release)
add_suite(dc.large dc_test Large*/dc_model long)
add_suite(dc.large_mlx5 dc_test Large*/dc_mlx5_model long)
set_tests_properties(dc.large dc.large_mlx5 PROPERTIES RESOURCE_LOCK memory TIMEOUT 1800)
add_suite(job job_test * asan)
add_suite(shm shm_test * asan)
add_suite(simulation simulation_test * asan)
add_suite(corpus corpus_test * asan)
add_suite(whole_stack.sanitized whole_stack_test * asan)
add_suite(whole_stack whole_stack_test * release)
set_property(TEST whole_stack.sanitized PROPERTY ENVIRONMENT TOWLINE_TEST_SEEDS=1-100)
set_property(TEST whole_stack PROPERTY ENVIRONMENT TOWLINE_TEST_SEEDS=101-2100)
add_suite(soak soak_test * release)
add_suite(tcp tcp_test * asan)
add_suite(unit unit_test * asan)

# These need the devices of TOWLINE_TEST_DEVICES, and fail without them.
foreach(transport rc ud dc)
  add_suite(conformance.${transport} conformance_test */${transport} rdma ${transport}_lossy)
  add_suite(waiting.${transport} waiting_test */${transport} rdma rdma_tsan)
  add_suite(regression.${transport} regression_test */${transport} rdma_long ${transport}_lossy)
  add_suite(allocation.${transport} allocation_test */${transport} rdma_long)
  add_suite(scale.${transport} scale_test LargeBatch.*/${transport} rdma_long)
endforeach()
add_suite(conformance.dc_lean conformance_test */dc_lean rdma_long)
add_suite(conformance.ud_mixed conformance_test */ud_mixed rdma_long)
add_suite(soak.rdma soak_test * rc_lossy)
add_suite(dc.dc dc_test */dc rdma_long)
add_suite(rc.rc rc_test */rc rdma rdma_asan)

if(TOWLINE_BUILD_CLI AND TOWLINE_BUILD_EXAMPLES)
  add_python_suite(program test_towline asan)
  add_python_suite(graph test_graph.Local asan)
  add_python_suite(graph.networks test_graph.Networks release)
  add_python_suite(examples "test_examples.Hello;test_examples.CopyFile" asan)
  add_python_suite(examples.huge test_examples.CopyHugeFile long)
  add_python_suite(program.rc test_rdma rdma)
  add_dependencies(for_rdma tensor_rpc kv_cache event_loop)
  add_python_suite(docs test_docs release)
  if(TOWLINE_INSTALL)
    add_python_suite(package test_package.Installed release)
    add_python_suite(package.fetched test_package.Fetched release)
    add_dependencies(for_release installables)
  endif()
  if(TOWLINE_WITH_PMIX)
    add_python_suite(graph.mpirun test_graph.Mpirun release)
  endif()
endif()

if(TOWLINE_BUILD_PROVIDER)
  add_test_program(provider_test provider/control_test.cc provider/transfer_test.cc)
  target_link_libraries(provider_test PRIVATE fabric)
  target_compile_options(provider_test PRIVATE -Wno-missing-field-initializers)
  target_compile_options(all_tests PRIVATE -Wno-missing-field-initializers)
  add_dependencies(provider_test towline_provider)
  add_suite(provider provider_test * asan tsan)
  set_property(TEST provider PROPERTY ENVIRONMENT FI_PROVIDER=towline
                                      FI_PROVIDER_PATH=$<TARGET_FILE_DIR:towline_provider>)
  add_python_suite(mpi test_mpi.OneHost release)
  add_python_suite(mpi.long test_mpi.OneHostAtLength long)
  add_python_suite(mpi.rdma test_mpi.Rdma rdma)
  add_python_suite(mpi.rdma_long test_mpi.RdmaAtLength rdma_long)
  foreach(label release long rdma rdma_long)
    add_dependencies(for_${label} towline_provider)
  endforeach()
endif()

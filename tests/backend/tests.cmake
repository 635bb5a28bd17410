# The groups' tests again, over the network: see support/hosts.h.
set(namespaces ${CMAKE_CURRENT_SOURCE_DIR}/support/namespaces.sh)

# UCX is not instrumented, and crashes the thread sanitizer. That build gets another transport.
if(WEFT_SANITIZE MATCHES thread)
  add_library(weft_socket_transport OBJECT transport/socket_transport.c)
  target_link_libraries(weft_socket_transport PRIVATE weft_internal)
  target_include_directories(weft_socket_transport PRIVATE .)
  target_sources(weft_test_support INTERFACE $<TARGET_OBJECTS:weft_socket_transport>)
endif()

function(weft_needs_transport)
  set_property(TEST ${ARGN} APPEND PROPERTY LABELS network)
  if(NOT WEFT_HAS_UCX AND NOT WEFT_SANITIZE MATCHES thread)
    set_tests_properties(${ARGN} PROPERTIES DISABLED ON)
  endif()
endfunction()

function(weft_needs_ucx)
  weft_needs_transport(${ARGN})
  if(WEFT_SANITIZE MATCHES thread)
    set_tests_properties(${ARGN} PROPERTIES DISABLED ON)
  endif()
endfunction()

# `place` is loopback or namespaces. The remaining arguments are test programs, and perhaps FULL.
function(weft_add_layout place hosts)
  cmake_parse_arguments(PARSE_ARGV 2 layout FULL "" "")
  if(layout_FULL)
    set(full FULL)
  endif()
  if(place STREQUAL namespaces)
    set(launcher ${namespaces} 2)
  endif()
  foreach(program ${layout_UNPARSED_ARGUMENTS})
    set(name ${program}_on_${place}_${hosts})
    weft_add_test(${name} ${full} COMMAND ${launcher} $<TARGET_FILE:${program}>
                  ENVIRONMENT WEFT_TEST_HOSTS=${hosts})
    weft_needs_transport(${name})
  endforeach()
endfunction()

weft_needs_transport(backend_hosts bootstrap_tcp monitor_subgroups p2p_across_hosts)
weft_needs_ucx(backend_cluster backend_resources transport_ucx)

set(conformance group_collectives group_errors group_p2p group_same_bits group_fault)
weft_add_layout(loopback 01021 ${conformance} group_failure group_program group_subgroup)
weft_add_layout(loopback 01021 group_diagnostics base_clock)
weft_add_layout(loopback 010 group_callback_program group_destroy attention_decode experts_passes)
weft_add_layout(loopback ucx FULL group_callback_order group_callback_program group_waits)
weft_add_layout(loopback ucx FULL group_diagnostics group_destroy group_staging base_clock)
if(WEFT_SANITIZE)
  weft_add_layout(loopback ucx FULL ${conformance} group_failure group_order)
else()
  weft_add_layout(loopback ucx ${conformance} group_failure group_order)
  # Namespaces add no path through weft, so the sanitizers do without them.
  weft_add_layout(namespaces 0101 group_failure)
  weft_add_layout(namespaces 0101 FULL ${conformance} attention_methods matmul_products)
  weft_add_layout(namespaces 0111 FULL ${conformance} group_failure)
endif()

target_sources(bootstrap_local PRIVATE bootstrap/start_up.c)
target_sources(bootstrap_tcp PRIVATE bootstrap/start_up.c)

target_link_options(transport_ucx PRIVATE LINKER:--export-dynamic)

target_compile_definitions(backend_cluster PRIVATE TEST_NAMESPACES="${namespaces}")

target_link_options(backend_tuning PRIVATE LINKER:--wrap=weft_team_start)

# The probe seldom chooses one copy on some CPUs, so these tests also run with it forced.
foreach(program group_p2p group_fault)
  weft_add_test(${program}_with_one_copy COMMAND $<TARGET_FILE:${program}> ENVIRONMENT WEFT_ONE_COPY=1)
endforeach()

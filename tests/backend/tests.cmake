# The groups' tests again, over the network: see support/hosts.h.
set(namespaces ${CMAKE_CURRENT_SOURCE_DIR}/support/namespaces.sh)

# `place` is loopback or namespaces; the remaining arguments are test programs.
function(weft_add_layout place hosts)
  foreach(program ${ARGN})
    set(name ${program}_on_${place}_${hosts})
    if(place STREQUAL namespaces)
      add_test(NAME ${name} COMMAND ${namespaces} 2 $<TARGET_FILE:${program}>)
    else()
      add_test(NAME ${name} COMMAND ${program})
    endif()
    set_tests_properties(${name} PROPERTIES TIMEOUT 900 SKIP_RETURN_CODE 77 LABELS network ENVIRONMENT
                                            "WEFT_TEST_HOSTS=${hosts};TSAN_OPTIONS=atexit_sleep_ms=0")
  endforeach()
endfunction()

# UCX is not instrumented: it crashes the thread sanitizer, or draws its false reports.
if(WEFT_HAS_UCX AND NOT WEFT_SANITIZE MATCHES thread)
  set(conformance group_collectives group_errors group_p2p group_same_bits)
  set(failures group_failure group_fault)
  weft_add_layout(loopback 01021 ${conformance} ${failures} group_program group_subgroup)
  weft_add_layout(loopback ucx ${conformance} ${failures} group_order)
  # Namespaces add no path through weft.
  if(NOT WEFT_SANITIZE)
    weft_add_layout(namespaces 0101 ${conformance} ${failures} attention_methods matmul_products)
    weft_add_layout(namespaces 0111 ${conformance} ${failures})
  endif()
else()
  set_tests_properties(backend_hosts backend_hub backend_cluster PROPERTIES DISABLED ON)
endif()

target_sources(backend_meeting PRIVATE backend/start_up.c)
target_sources(backend_hub PRIVATE backend/start_up.c)

target_compile_definitions(backend_cluster PRIVATE TEST_NAMESPACES="${namespaces}")
set_tests_properties(backend_cluster PROPERTIES SKIP_RETURN_CODE 77)
set_tests_properties(backend_hosts backend_hub backend_cluster PROPERTIES LABELS network)

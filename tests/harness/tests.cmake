# The tests of the tests: support/check.sh must fail on each fault, with a report that matches.
function(weft_add_fault name report)
  set(check ${CMAKE_CURRENT_SOURCE_DIR}/support/check.sh)
  add_test(NAME harness_${name}
           COMMAND sh -c [[ulimit -c 0; ! output=$("$@") && echo "$output" | grep "$0"]] "${report}"
                   ${check} ${ARGN})
  set_tests_properties(harness_${name} PROPERTIES TIMEOUT 600 ENVIRONMENT WEFT_TEST_ONLY=${name})
endfunction()

add_executable(harness_faults harness/faults.c)
target_link_libraries(harness_faults PRIVATE weft_test_support weft_static)
set(faults 0 passed $<TARGET_FILE:harness_faults>)

weft_add_fault(wrong_status "status is 3, not 0" 0 right sh -c "echo right && exit 3")
weft_add_fault(wrong_output "lacks" 0 right echo wrong)
weft_add_fault(second_failure_in_a_job "a process reported" 137 . ${weft_run} -n 2 --keep-going
               sh -c [[test $RANK = 0 && kill -9 $$ || exit 3]])
weft_add_fault(check_in_an_orphan "number == 0" ${faults})
weft_add_fault(abort_of_a_rank_that_may_die "wait status 0x" ${faults})
weft_add_fault(timeout_on_every_try "last error: .* timed out" ${faults})
if(WEFT_SANITIZE MATCHES undefined)
  weft_add_fault(undefined_in_an_orphan "signed integer overflow" ${faults})
endif()
if(WEFT_SANITIZE MATCHES address)
  weft_add_fault(overflow_in_an_orphan "heap-buffer-overflow\\|insufficient space" ${faults})
  weft_add_fault(leak_before_an_exit "detected memory leaks" ${faults})
endif()
if(WEFT_SANITIZE MATCHES thread)
  weft_add_fault(race_before_a_death "data race" ${faults})
endif()

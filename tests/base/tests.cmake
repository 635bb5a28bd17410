set(quota ${CMAKE_CURRENT_SOURCE_DIR}/support/quota.sh)

# Two ranks have less than a CPU each under the first quota, and two each under the second.
foreach(millicpus 1500 5000)
  set(name base_quota_of_${millicpus})
  set(command ${quota} ${millicpus} $<TARGET_FILE:base_quota>)
  weft_add_test(${name} COMMAND ${command})
  weft_add_test(${name}_on_loopback_01 COMMAND ${command} ENVIRONMENT WEFT_TEST_HOSTS=01)
  weft_needs_transport(${name}_on_loopback_01)
endforeach()

weft_add_test(cli_run_under_a_quota OUTPUT "^1 thread$"
              COMMAND ${quota} 1500 ${weft_run} -n 1 sh -c "echo $OMP_NUM_THREADS thread")
weft_add_test(cli_bench_under_a_quota OUTPUT "the CPU quota is 1.5, for 2 ranks on this host"
              COMMAND ${quota} 1500 $<TARGET_FILE:weft_cli> bench --sizes 16 --repeats 1 broadcast)

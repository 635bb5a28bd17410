set(gpu_tests gpu_collectives gpu_costs gpu_failure gpu_graphs gpu_outputs gpu_p2p gpu_streams gpu_symbols)

# The hosts' part, over the network.
weft_add_layout(loopback 01 gpu_p2p)

# Ranks that share a GPU pose as hosts of their own, where NCCL notices a death before weft does.
weft_add_test(gpu_lost_rank_between_hosts COMMAND $<TARGET_FILE:gpu_failure>
              ENVIRONMENT CUDA_VISIBLE_DEVICES=0 WEFT_TEST_ONLY=a_lost_rank_is_named)

# One library mocks both CUDA's driver and NCCL, as that `version` of it.
function(weft_add_mock name version)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS gpu/mock/*.c)
  add_library(${name} MODULE ${sources})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${name} PRIVATE MOCK_VERSION=${version})
  # The thread sanitizer cannot see how the loader frees a detached thread's variables.
  target_compile_options(${name} PRIVATE -ftls-model=initial-exec)
  target_link_libraries(${name} PRIVATE Threads::Threads m)
  target_link_options(${name} PRIVATE LINKER:-Bsymbolic)
endfunction()

weft_add_mock(mock_recent 22809)
weft_add_mock(mock_old 22602)

add_library(weft_gpu_fixture OBJECT gpu/fixture.c gpu/cuda.c)
target_link_libraries(weft_gpu_fixture PUBLIC weft_test_support weft_static)

# The same suite on Ascend: as npu_NAME on an A2, and on the other chips and an old CANN. Only the
# old CANN takes other paths through weft's threads, so the sanitizers leave the rest to `full`.
add_library(weft_npu_fixture OBJECT gpu/fixture.c gpu/ascend.c)
target_compile_definitions(weft_npu_fixture PUBLIC TEST_NPU)
target_link_libraries(weft_npu_fixture PUBLIC weft_test_support weft_static)
if(WEFT_SANITIZE)
  set(when_sanitized FULL)
endif()
foreach(part collectives failure outputs p2p streams hccl)
  set(program npu_${part})
  if(NOT TARGET ${program})
    add_executable(${program} gpu/${part}_test.c)
    weft_add_test(${program} COMMAND $<TARGET_FILE:${program}>)
  endif()
  target_link_libraries(${program} PRIVATE weft_npu_fixture)
  add_dependencies(${program} mock_cann mock_cann_old)
  weft_add_test(${program}_on_a3 ${when_sanitized} COMMAND $<TARGET_FILE:${program}>
                ENVIRONMENT WEFT_TEST_CHIP=Ascend910_9391)
  weft_add_test(${program}_on_950 ${when_sanitized} COMMAND $<TARGET_FILE:${program}>
                ENVIRONMENT WEFT_TEST_CHIP=Ascend950PR_9599)
  weft_add_test(${program}_on_old_cann COMMAND $<TARGET_FILE:${program}> ENVIRONMENT WEFT_TEST_OLD=1)
endforeach()

if(WEFT_SANITIZE MATCHES thread)
  add_executable(gpu_late_joins gpu/outputs_test.c gpu/late_joins.c)
  target_link_options(gpu_late_joins PRIVATE LINKER:--wrap=pthread_join,--wrap=pthread_detach)
  weft_add_test(gpu_late_joins COMMAND $<TARGET_FILE:gpu_late_joins>)
  list(APPEND gpu_tests gpu_late_joins)
endif()

add_executable(gpu_bench ${PROJECT_SOURCE_DIR}/bench/nccl.c)
foreach(program ${gpu_tests} gpu_bench)
  target_link_libraries(${program} PRIVATE weft_gpu_fixture)
  add_dependencies(${program} mock_recent mock_old)
endforeach()

target_link_options(gpu_costs PRIVATE LINKER:--wrap=pthread_create,--wrap=calloc,--wrap=malloc)

# On the mock the benchmark measures nothing, but it must run.
weft_add_test(gpu_bench_runs COMMAND ${weft_run} -n 2 $<TARGET_FILE:gpu_bench> --mock
              OUTPUT "all_to_all .*is not judged")

set(folders $ENV{NCCL_HOME} $ENV{CUDA_HOME} /usr/local/cuda)
find_library(WEFT_REAL_DRIVER NAMES libcuda.so.1 cuda HINTS ${folders}
             PATH_SUFFIXES lib64/stubs lib/stubs)
find_library(WEFT_REAL_NCCL NAMES libnccl.so.2 HINTS ${folders} PATH_SUFFIXES lib64 lib)
foreach(library REAL_DRIVER REAL_NCCL)
  if(WEFT_${library})
    target_compile_definitions(gpu_symbols PRIVATE ${library}="${WEFT_${library}}")
  endif()
endforeach()

# Registers a test, which support/check.sh runs. It must exit with STATUS (0), and print OUTPUT.
# With FULL it gets the label `full`, which `make` leaves out unless WEFT_TEST_FULL is set.
function(weft_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test FULL "STATUS;OUTPUT" "COMMAND;ENVIRONMENT;LABELS")
  if(NOT test_STATUS)
    set(test_STATUS 0)
  endif()
  if(NOT test_OUTPUT)
    set(test_OUTPUT "[0-9]+ passed, 0 failed")
  endif()
  if(test_FULL)
    list(APPEND test_LABELS full)
  endif()
  add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/support/check.sh ${test_STATUS}
                                "${test_OUTPUT}" ${test_COMMAND})
  set_tests_properties(${name} PROPERTIES TIMEOUT 1800 SKIP_RETURN_CODE 77 LABELS "${test_LABELS}"
                                          ENVIRONMENT "${test_ENVIRONMENT}")
endfunction()

file(GLOB support CONFIGURE_DEPENDS support/*.c)
add_library(weft_test_support STATIC ${support})

# SIMDe runs the kernels of each x86 instruction set that this CPU lacks. It always runs the newest,
# so that a machine that has them all notices an intrinsic that SIMDe lacks.
find_path(SIMDE_INCLUDE_DIR simde/x86/avx512.h)
function(weft_emulate name cpu_flag)
  file(STRINGS /proc/cpuinfo has_it REGEX "^flags.* ${cpu_flag}( |$)" LIMIT_COUNT 1)
  if(has_it AND NOT name STREQUAL avx512_bf16 AND NOT DEFINED ENV{WEFT_TEST_FULL})
    return()
  endif()
  string(TOUPPER ${name} upper)
  # GCC takes minutes to optimise vectors that are wider than the CPU's.
  weft_add_kernels(emulated_${name} -DEMULATE_${upper} -Wno-psabi -fno-sanitize=thread -Og)
  target_include_directories(weft_kernels_emulated_${name} SYSTEM PRIVATE support/simde
                                                                          ${SIMDE_INCLUDE_DIR})
  target_compile_options(weft_kernels_emulated_${name} PRIVATE "SHELL:-include immintrin.h")
  target_sources(weft_test_support PRIVATE $<TARGET_OBJECTS:weft_kernels_emulated_${name}>)
  set_property(SOURCE support/tables.c APPEND PROPERTY COMPILE_DEFINITIONS HAS_EMULATED_${upper})
endfunction()
if(SIMDE_INCLUDE_DIR AND NOT CMAKE_CROSSCOMPILING)
  weft_emulate(avx2 avx2)
  weft_emulate(avx512 avx512f)
  weft_emulate(avx512_bf16 avx512_bf16)
endif()

# The generic table has the same source, and these checks would triple the others' time to build.
foreach(table avx2 avx512 avx512_bf16 neon emulated_avx2 emulated_avx512 emulated_avx512_bf16)
  if(TARGET weft_kernels_${table} AND WEFT_SANITIZE AND NOT DEFINED ENV{WEFT_TEST_FULL})
    target_compile_options(weft_kernels_${table} PRIVATE -fno-sanitize=undefined)
  endif()
endforeach()

target_include_directories(weft_test_support PUBLIC .)
target_link_libraries(weft_test_support PUBLIC weft_internal)
# The references' arithmetic would otherwise take most of a sanitized test's time.
if(WEFT_SANITIZE)
  target_compile_options(weft_test_support PRIVATE -O2)
endif()

file(GLOB_RECURSE tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.c)
foreach(source ${tests})
  string(REGEX REPLACE "_test\\.c$" "" name ${source})
  string(REPLACE / _ name ${name})
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE weft_test_support weft_static)
  weft_add_test(${name} COMMAND $<TARGET_FILE:${name}>)
endforeach()

# These start no thread.
if(WEFT_SANITIZE MATCHES thread)
  set_property(TEST kernel_attention kernel_matmul kernel_reduce recompute_solve APPEND PROPERTY LABELS full)
endif()

set(weft_run $<TARGET_FILE:weft_cli> run)

# A folder's own additions, such as the same tests over another back end.
file(GLOB_RECURSE additions CONFIGURE_DEPENDS tests.cmake)
foreach(addition ${additions})
  include(${addition})
endforeach()

weft_add_test(example_all_reduce COMMAND ${weft_run} -n 4 $<TARGET_FILE:all_reduce>
              OUTPUT "rank 3: there are 4 ranks, which add up to 6")
weft_add_test(example_attention COMMAND ${weft_run} -n 3 $<TARGET_FILE:attention>
              OUTPUT "sees positions around 649.5")
# 137 is the killed rank's status.
weft_add_test(example_survive COMMAND ${weft_run} -n 3 --keep-going $<TARGET_FILE:survive>
              STATUS 137 OUTPUT "step 2: rank 2 died.*step 3: 2 ranks")

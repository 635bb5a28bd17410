# AVX-512's tile shapes in plain vector C, so that they are tested on any CPU.
weft_add_kernels(wide -DWEFT_WIDE_VECTORS -Wno-psabi -fno-sanitize=thread)

file(GLOB support CONFIGURE_DEPENDS support/*.c)
add_library(weft_test_support STATIC ${support} $<TARGET_OBJECTS:weft_kernels_wide>)
target_include_directories(weft_test_support PUBLIC .)
target_link_libraries(weft_test_support PUBLIC weft_static)

file(GLOB_RECURSE tests CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *_test.c)
foreach(source ${tests})
  string(REGEX REPLACE "^(.*)/(.*)_test\\.c$" "\\1_\\2" name ${source})
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE weft_test_support)
  add_test(NAME ${name} COMMAND ${name})
  # By default the thread sanitizer delays each exit by a second.
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 ENVIRONMENT TSAN_OPTIONS=atexit_sleep_ms=0)
endforeach()

# A folder's own additions, such as the same tests over another back end.
file(GLOB_RECURSE additions CONFIGURE_DEPENDS tests.cmake)
foreach(addition ${additions})
  include(${addition})
endforeach()

function(weft_add_example name output)
  add_test(NAME example_${name} COMMAND weft_cli run ${ARGN} $<TARGET_FILE:${name}>)
  set_tests_properties(example_${name} PROPERTIES TIMEOUT 60 PASS_REGULAR_EXPRESSION "${output}")
endfunction()

weft_add_example(all_reduce "rank 3: there are 4 ranks, which add up to 6" -n 4)
weft_add_example(survive "step 2: rank 2 died.*step 3: 2 ranks" -n 3 --keep-going)
weft_add_example(attention "sees positions around 649.5" -n 3)

# The thread sanitizer would shadow every one of its gigabytes.
if(WEFT_SANITIZE MATCHES thread)
  set_tests_properties(group_huge PROPERTIES DISABLED ON)
endif()

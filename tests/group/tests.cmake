# The library that ships is optimised at link time, and the one in the other tests is not.
if(NOT WEFT_SANITIZE)
  foreach(topic collectives p2p errors order)
    add_executable(shipped_${topic} group/${topic}_test.c)
    target_link_libraries(shipped_${topic} PRIVATE weft_test_support weft)
    weft_add_test(shipped_${topic} COMMAND $<TARGET_FILE:shipped_${topic}>)
  endforeach()
endif()

# A sanitizer shadows every one of its gigabytes, which the thread sanitizer cannot afford at all.
if(WEFT_SANITIZE MATCHES thread)
  set_tests_properties(group_huge PROPERTIES DISABLED ON)
elseif(WEFT_SANITIZE)
  set_tests_properties(group_huge PROPERTIES LABELS full)
endif()

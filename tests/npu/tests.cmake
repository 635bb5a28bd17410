# One library mocks both ACL and HCCL. The old one lacks what CANN 8.1 lacks.
function(weft_add_cann_mock name is_old)
  file(GLOB sources CONFIGURE_DEPENDS npu/mock/*.c gpu/mock/common/*.c)
  add_library(${name}_objects OBJECT ${sources})
  target_include_directories(${name}_objects PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${name}_objects PRIVATE MOCK_IS_OLD=${is_old})
  # The thread sanitizer cannot see how the loader frees a detached thread's variables.
  target_compile_options(${name}_objects PRIVATE -ftls-model=initial-exec)
  target_link_libraries(${name}_objects PUBLIC Threads::Threads m)
  add_library(${name} MODULE)
  target_link_libraries(${name} PRIVATE ${name}_objects)
  target_link_options(${name} PRIVATE LINKER:-Bsymbolic)
endfunction()

weft_add_cann_mock(mock_cann 0)
weft_add_cann_mock(mock_cann_old 1)

file(GLOB rules CONFIGURE_DEPENDS npu/rules/*.c)
target_sources(npu_rules PRIVATE ${rules})
target_link_libraries(npu_rules PRIVATE mock_cann_objects)
target_compile_definitions(npu_rules PRIVATE RECENT_MOCK="$<TARGET_FILE:mock_cann>"
                                             OLD_MOCK="$<TARGET_FILE:mock_cann_old>")
add_dependencies(npu_rules mock_cann mock_cann_old)

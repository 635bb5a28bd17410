# One library mocks both ACL and HCCL. The old one lacks what CANN 8.1 lacks.
function(weft_add_cann_mock name is_old)
  file(GLOB sources CONFIGURE_DEPENDS npu/mock/*.c gpu/mock/common/*.c)
  add_library(${name} MODULE ${sources})
  target_include_directories(${name} PRIVATE . ${PROJECT_SOURCE_DIR}/src)
  target_compile_definitions(${name} PRIVATE MOCK_IS_OLD=${is_old})
  # The thread sanitizer cannot see how the loader frees a detached thread's variables.
  target_compile_options(${name} PRIVATE -ftls-model=initial-exec)
  target_link_libraries(${name} PRIVATE Threads::Threads m)
  target_link_options(${name} PRIVATE LINKER:-Bsymbolic)
endfunction()

weft_add_cann_mock(mock_cann 0)
weft_add_cann_mock(mock_cann_old 1)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_executable(weft_cli ${sources})
target_include_directories(weft_cli PRIVATE .)
target_link_libraries(weft_cli PRIVATE weft_static)
set_target_properties(weft_cli PROPERTIES OUTPUT_NAME weft
                                          RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

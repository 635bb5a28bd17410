find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.SABIModule)

file(GLOB sources CONFIGURE_DEPENDS binding/*.c)
python_add_library(_core MODULE USE_SABI 3.10 WITH_SOABI ${sources})
target_link_libraries(_core PRIVATE weft::weft)
set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN)

install(TARGETS _core weft LIBRARY DESTINATION weft)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include DESTINATION weft)
install(TARGETS weft_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})

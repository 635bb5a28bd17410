find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.SABIModule)

file(GLOB sources CONFIGURE_DEPENDS binding/*.c)
python_add_library(_core MODULE USE_SABI 3.10 WITH_SOABI ${sources})
target_link_libraries(_core PRIVATE weft::weft)
set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN/lib)
install(TARGETS _core LIBRARY DESTINATION weft)

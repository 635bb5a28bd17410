# The library, its headers and the command, with what find_package and pkg-config look for. A wheel
# gets the same tree inside its package.
include(CMakePackageConfigHelpers)

if(SKBUILD)
  set(CMAKE_INSTALL_BINDIR ${SKBUILD_SCRIPTS_DIR})
  set(CMAKE_INSTALL_LIBDIR weft/lib)
  set(CMAKE_INSTALL_INCLUDEDIR weft/include)
  # A wheel holds no symbolic links, so a linker script stands in for the usual one.
  file(WRITE ${PROJECT_BINARY_DIR}/link/libweft.so "INPUT(libweft.so.${WEFT_ABI})\n")
  install(FILES ${PROJECT_BINARY_DIR}/link/libweft.so DESTINATION ${CMAKE_INSTALL_LIBDIR})
  set(namelink NAMELINK_SKIP)
else()
  set_target_properties(weft PROPERTIES VERSION ${PROJECT_VERSION})
endif()
include(GNUInstallDirs)

install(TARGETS weft EXPORT weft LIBRARY ${namelink} INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS weft_cli)
install(DIRECTORY include/weft TYPE INCLUDE)

install(EXPORT weft NAMESPACE weft:: FILE weft-config.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/weft)
# Programs keep working with every later release.
write_basic_package_version_file(weft-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/weft-config-version.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/weft)

# Relative to the file itself, so that the tree may be moved.
file(RELATIVE_PATH headers_from_library ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/weft.pc.in weft.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/weft.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

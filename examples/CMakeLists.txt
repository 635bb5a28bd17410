foreach(name all_reduce survive)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE weft::weft)
endforeach()

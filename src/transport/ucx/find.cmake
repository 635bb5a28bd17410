# Only UCX's headers are needed here: the library is loaded when a group first spans hosts.
find_path(UCX_INCLUDE_DIR ucp/api/ucp.h HINTS ENV UCX_HOME ENV CONDA_PREFIX PATH_SUFFIXES include)
option(WEFT_UCX "Build the back ends for several hosts, if UCX's headers are found" ON)

if(WEFT_UCX AND UCX_INCLUDE_DIR)
  list(FILTER sources EXCLUDE REGEX "/transport/ucx/absent.c$")
  target_include_directories(weft_internal SYSTEM INTERFACE ${UCX_INCLUDE_DIR})
  target_link_libraries(weft_internal INTERFACE ${CMAKE_DL_LIBS})
  set(WEFT_HAS_UCX ON CACHE INTERNAL "")
else()
  message(STATUS "Building without UCX, so all ranks of a job must be on one host")
  list(FILTER sources EXCLUDE REGEX "/transport/ucx/(library|ucx).c$")
  set(WEFT_HAS_UCX OFF CACHE INTERNAL "")
endif()

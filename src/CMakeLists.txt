add_library(weft_internal INTERFACE)
target_include_directories(weft_internal INTERFACE . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(weft_internal INTERFACE Threads::Threads m)
target_compile_options(weft_internal INTERFACE -fopenmp-simd)
# GCC would clear and copy small structs with `rep`, whose start costs more than the C library's call.
if(CMAKE_C_COMPILER_ID STREQUAL GNU AND CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_options(weft_internal INTERFACE -mstringop-strategy=libcall)
endif()
if(OpenMP_C_FOUND)
  target_link_libraries(weft_internal INTERFACE OpenMP::OpenMP_C)
endif()

# Compiles the kernels once more, as the table weft_kernels_<name>, with the remaining arguments.
function(weft_add_kernels name)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/kernel/*.c)
  list(FILTER sources EXCLUDE REGEX "/dispatch.c$")
  add_library(weft_kernels_${name} OBJECT ${sources})
  target_link_libraries(weft_kernels_${name} PRIVATE weft_internal)
  target_compile_definitions(weft_kernels_${name} PRIVATE WEFT_ISA_NAME=${name})
  target_compile_options(weft_kernels_${name} PRIVATE -fwrapv -ffp-contract=fast -fno-trapping-math
                                                      ${ARGN})
endfunction()

# A table that dispatch.c may choose, on a CPU for which Linux lists `cpu_flag`.
macro(weft_add_table name cpu_flag)
  if(WEFT_ALL_KERNELS OR cpu_flags MATCHES " ${cpu_flag}( |$)")
    weft_add_kernels(${name} ${ARGN})
    list(APPEND tables ${name})
    string(TOUPPER WEFT_HAS_${name} definition)
    set_property(SOURCE kernel/dispatch.c APPEND PROPERTY COMPILE_DEFINITIONS ${definition})
  endif()
endmacro()

if(NOT WEFT_ALL_KERNELS)
  file(STRINGS /proc/cpuinfo cpu_flags REGEX "^(flags|Features)" LIMIT_COUNT 1)
endif()
weft_add_kernels(generic)
set(tables generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  weft_add_table(avx2 avx2 -mavx2 -mfma -mf16c)
  weft_add_table(avx512 avx512f ${avx512})
  weft_add_table(avx512_bf16 avx512_bf16 ${avx512} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  weft_add_table(neon asimd -DWEFT_NEON)
endif()
list(TRANSFORM tables REPLACE ".+" "$<TARGET_OBJECTS:weft_kernels_\\0>" OUTPUT_VARIABLE objects)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
list(FILTER sources EXCLUDE REGEX "/src/kernel/[^/]*$")
# A back end that needs another library looks for it, and otherwise takes itself out of `sources`.
file(GLOB searches CONFIGURE_DEPENDS backend/*/find.cmake)
foreach(search ${searches})
  include(${search})
endforeach()
add_library(weft_objects OBJECT ${sources} kernel/dispatch.c)
target_link_libraries(weft_objects PRIVATE weft_internal)
list(APPEND objects $<TARGET_OBJECTS:weft_objects>)
# A small collective passes through a dozen files. Each test would pay for this again as it links.
if(CMAKE_BUILD_TYPE STREQUAL Release AND NOT WEFT_TESTS AND CMAKE_C_COMPILER_ID STREQUAL GNU)
  target_compile_options(weft_objects PRIVATE -flto=auto -fno-semantic-interposition)
endif()

add_library(weft SHARED ${objects})
add_library(weft::weft ALIAS weft)
target_include_directories(weft PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(weft PRIVATE weft_internal)
# Its threads may outlive a dlclose.
target_link_options(weft PRIVATE LINKER:-z,nodelete)
set_target_properties(weft PROPERTIES SOVERSION ${WEFT_ABI} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# For the command and the tests, which also use the library's inside.
add_library(weft_static STATIC ${objects})
target_link_libraries(weft_static PUBLIC weft_internal)

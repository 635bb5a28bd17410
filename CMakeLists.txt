cmake_minimum_required(VERSION 3.20)

file(STRINGS include/weft/status.h version_line REGEX "define WEFT_VERSION")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(weft VERSION ${version} LANGUAGES C)
# In the library's file name. It stays as long as tests/release/api.txt only grows.
set(WEFT_ABI 0)

option(WEFT_TESTS "Build the C tests" OFF)
option(WEFT_ALL_KERNELS "Build kernels for CPUs other than this one too" ON)
option(WEFT_WERROR "Treat warnings as errors" OFF)
set(WEFT_SANITIZE "" CACHE STRING "Sanitizers, such as address,undefined or thread")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow -Wvla -Wstrict-prototypes -Wmissing-prototypes
                    -Wno-missing-field-initializers -Wno-missing-braces
                    $<$<BOOL:${WEFT_WERROR}>:-Werror>)
if(WEFT_SANITIZE)
  add_compile_options(-fsanitize=${WEFT_SANITIZE} -fno-sanitize-recover=all -Og -g1)
  add_link_options(-fsanitize=${WEFT_SANITIZE})
  set(WEFT_ALL_KERNELS OFF)
endif()

find_package(Threads REQUIRED)
# The thread sanitizer cannot see inside OpenMP's runtime, and would report its barriers as races.
if(NOT WEFT_SANITIZE MATCHES thread)
  find_package(OpenMP COMPONENTS C)
  if(NOT OpenMP_C_FOUND)
    message(WARNING "OpenMP was not found, so attention and products will use one thread a rank")
  endif()
endif()

add_subdirectory(src)
add_subdirectory(cli)

if(SKBUILD)
  add_subdirectory(python)
else()
  add_subdirectory(examples)
endif()
include(cmake/install.cmake)

if(WEFT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

# Only the headers are needed: the libraries are loaded when a GPU is first used.
option(WEFT_GPU "Build in CUDA streams and NCCL if their headers are found" ON)

if(WEFT_GPU)
  set(roots ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda)
  find_path(WEFT_CUDA_INCLUDE cuda.h HINTS ${roots} PATH_SUFFIXES include)
  find_path(WEFT_NCCL_INCLUDE nccl.h HINTS $ENV{NCCL_HOME} ${roots} PATH_SUFFIXES include)
endif()

if(WEFT_GPU AND WEFT_CUDA_INCLUDE AND WEFT_NCCL_INCLUDE)
  include(CheckCSourceCompiles)
  set(CMAKE_REQUIRED_INCLUDES ${WEFT_NCCL_INCLUDE} ${WEFT_CUDA_INCLUDE})
  check_c_source_compiles([[
    #include <cuda.h>
    #include <nccl.h>
    _Static_assert(CUDA_VERSION >= 12000 && NCCL_VERSION_CODE >= 21400, "too old");
    int main(void) { return 0; }
  ]] WEFT_GPU_HEADERS_WORK)
  unset(CMAKE_REQUIRED_INCLUDES)
endif()

target_link_libraries(weft_internal INTERFACE ${CMAKE_DL_LIBS})
if(WEFT_GPU AND WEFT_GPU_HEADERS_WORK)
  message(STATUS "GPU support: on, with ${WEFT_NCCL_INCLUDE}/nccl.h")
  target_include_directories(weft_internal SYSTEM INTERFACE ${WEFT_NCCL_INCLUDE} ${WEFT_CUDA_INCLUDE})
  list(FILTER sources EXCLUDE REGEX "/(cuda|nccl)_absent.c$")
else()
  message(STATUS "GPU support: off. It needs the headers of CUDA 12 and NCCL 2.14, or later")
  list(FILTER sources EXCLUDE REGEX "/src/(stream/cuda|backend/nccl)/[^/]*$")
endif()

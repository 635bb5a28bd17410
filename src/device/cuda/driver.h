/* CUDA's driver, which weft uses instead of the runtime. The driver has one name for all versions,
 * exists even if the runtime is linked statically, and switches devices without making a
 * context. */
#ifndef WEFT_DEVICE_CUDA_DRIVER_H
#define WEFT_DEVICE_CUDA_DRIVER_H

#include "base/library.h"
#include "device/cuda/api.h"
#include "device/device.h"

#define WEFT_DRIVER_FUNCTIONS(X)         \
    X(cuInit)                            \
    X(cuDriverGetVersion)                \
    X(cuGetErrorString)                  \
    X(cuDeviceGetCount)                  \
    X(cuDeviceGet)                       \
    X(cuDeviceGetName)                   \
    X(cuDeviceTotalMem)                  \
    X(cuDevicePrimaryCtxRetain)          \
    X(cuCtxPushCurrent)                  \
    X(cuCtxPopCurrent)                   \
    X(cuCtxGetStreamPriorityRange)       \
    X(cuThreadExchangeStreamCaptureMode) \
    X(cuStreamCreateWithPriority)        \
    X(cuStreamGetCtx)                    \
    X(cuStreamGetPriority)               \
    X(cuStreamIsCapturing)               \
    X(cuStreamWaitEvent)                 \
    X(cuStreamWaitValue32)               \
    X(cuStreamBatchMemOp)                \
    X(cuEventCreate)                     \
    X(cuEventRecord)                     \
    X(cuEventQuery)                      \
    X(cuPointerGetAttributes)            \
    X(cuMemHostAlloc)                    \
    X(cuMemHostGetDevicePointer)         \
    X(cuMemAllocAsync)                   \
    X(cuMemFreeAsync)                    \
    X(cuMemcpyDtoDAsync)                 \
    X(cuMemsetD8Async)

typedef struct weft_driver_functions {
    WEFT_DRIVER_FUNCTIONS(WEFT_SYMBOL_MEMBER)
} weft_driver_functions;

extern weft_driver_functions weft_driver;
extern const weft_device_ops weft_cuda_ops;

/* The driver's file, and loading `weft_driver` from that file. Neither needs a GPU. */
const char *weft_driver_file(void);
weft_status weft_driver_load(void);

weft_status weft_driver_start(int *count);

/* Gets the device's primary context, as the runtime does. */
weft_status weft_driver_open(int device);
CUcontext weft_driver_context(int device);
weft_status weft_driver_enter(int device, weft_device_saved *saved);
weft_status weft_driver_leave(weft_device_saved saved, weft_status status);

weft_status weft_driver_check(const char *function, CUresult result);

/* Calls a function of the driver's, and gives a status. */
#define WEFT_CUDA(function, ...) weft_driver_check(#function, weft_driver.function(__VA_ARGS__))

#endif

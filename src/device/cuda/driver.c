#include "device/cuda/driver.h"

#include "base/numbers.h"
#include "base/process.h"
#include "base/settings.h"

#include <stdatomic.h>

weft_driver_functions weft_driver;

/* Set once, by `start`. */
static weft_error failure;
static unsigned generation;
static int device_count;

static _Atomic(CUcontext) contexts[WEFT_MAX_DEVICES];

weft_status weft_driver_check(const char *function, CUresult result)
{
    const char *reason = NULL;

    if (result == CUDA_SUCCESS)
        return WEFT_OK;
    weft_driver.cuGetErrorString(result, &reason);
    return weft_fail(result == CUDA_ERROR_OUT_OF_MEMORY ? WEFT_ERR_RESOURCE : WEFT_ERR_SYSTEM,
                     "%s failed with CUDA error %d: %s", function, (int)result,
                     reason ? reason : "unknown");
}

const char *weft_driver_file(void)
{
    const char *file = weft_setting("WEFT_CUDA_LIBRARY");
    return file ? file : "libcuda.so.1";
}

weft_status weft_driver_load(void)
{
#define SYMBOL(name) WEFT_SYMBOL(weft_driver, name)
    static const weft_symbol symbols[] = {WEFT_DRIVER_FUNCTIONS(SYMBOL)};
    return weft_library_load(weft_driver_file(), symbols, WEFT_COUNT_OF(symbols));
}

static void start(void)
{
    weft_status status = weft_driver_load();

    if (status == WEFT_OK)
        status = WEFT_CUDA(cuInit, 0);
    if (status == WEFT_OK)
        status = WEFT_CUDA(cuDeviceGetCount, &device_count);
    generation = weft_process_generation();
    weft_error_keep(&failure, status);
}

weft_status weft_driver_start(int *count)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, start);
    WEFT_TRY(weft_error_raise(&failure));
    if (generation != weft_process_generation())
        return weft_fail(WEFT_ERR_FORKED,
                         "CUDA cannot be used in a fork of a process that used it");
    *count = device_count;
    return device_count > 0 ? WEFT_OK : weft_fail(WEFT_ERR_SYSTEM, "the driver lists none");
}

weft_status weft_driver_open(int device)
{
    CUcontext context;
    CUdevice handle;

    if (weft_driver_context(device))
        return WEFT_OK;
    /* Threads that race here get the same context, which is never released. */
    WEFT_TRY(WEFT_CUDA(cuDeviceGet, &handle, device));
    WEFT_TRY(WEFT_CUDA(cuDevicePrimaryCtxRetain, &context, handle));
    atomic_store(&contexts[device], context);
    return WEFT_OK;
}

CUcontext weft_driver_context(int device)
{
    return atomic_load(&contexts[device]);
}

/* In relaxed mode, weft's calls cannot invalidate a graph that some thread is capturing. */
weft_status weft_driver_enter(int device, weft_device_saved *saved)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;

    WEFT_TRY(WEFT_CUDA(cuCtxPushCurrent, weft_driver_context(device)));
    weft_driver.cuThreadExchangeStreamCaptureMode(&mode);
    *saved = (weft_device_saved){.capture_mode = (int)mode};
    return WEFT_OK;
}

weft_status weft_driver_leave(weft_device_saved saved, weft_status status)
{
    weft_driver.cuThreadExchangeStreamCaptureMode(
        &(CUstreamCaptureMode){(CUstreamCaptureMode)saved.capture_mode});
    weft_driver.cuCtxPopCurrent(&(CUcontext){NULL});
    return status;
}

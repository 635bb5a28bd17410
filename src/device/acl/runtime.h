/* ACL's functions, its devices and their contexts. */
#ifndef WEFT_DEVICE_ACL_RUNTIME_H
#define WEFT_DEVICE_ACL_RUNTIME_H

#include "base/library.h"
#include "device/acl/api.h"
#include "device/device.h"

#define WEFT_ACL_FUNCTIONS(X)            \
    X(aclInit)                           \
    X(aclGetRecentErrMsg)                \
    X(aclrtGetVersion)                   \
    X(aclrtGetSocName)                   \
    X(aclrtGetDeviceCount)               \
    X(aclrtSetDevice)                    \
    X(aclrtGetCurrentContext)            \
    X(aclrtSetCurrentContext)            \
    X(aclrtCreateStreamWithConfig)       \
    X(aclrtSetStreamFailureMode)         \
    X(aclrtStreamQuery)                  \
    X(aclrtStreamAbort)                  \
    X(aclrtDestroyStreamForce)           \
    X(aclmdlRICaptureGetInfo)            \
    X(aclmdlRICaptureThreadExchangeMode) \
    X(aclrtCreateEventExWithFlag)        \
    X(aclrtRecordEvent)                  \
    X(aclrtStreamWaitEvent)              \
    X(aclrtQueryEventStatus)             \
    X(aclrtMalloc)                       \
    X(aclrtFree)                         \
    X(aclrtMallocHost)                   \
    X(aclrtPointerGetAttributes)         \
    X(aclrtMemcpy)                       \
    X(aclrtMemcpyAsync)                  \
    X(aclrtMemsetAsync)                  \
    X(aclrtSubscribeReport)              \
    X(aclrtUnSubscribeReport)            \
    X(aclrtProcessReport)                \
    X(aclrtLaunchCallback)

typedef struct weft_acl_functions {
    WEFT_ACL_FUNCTIONS(WEFT_SYMBOL_MEMBER)
    /* Both are NULL in an old CANN. */
    WEFT_SYMBOL_MEMBER(aclrtValueWait)
    WEFT_SYMBOL_MEMBER(aclrtValueWrite)
} weft_acl_functions;

typedef enum weft_ascend_family {
    WEFT_ASCEND_UNSUPPORTED,
    WEFT_ASCEND_A2,
    WEFT_ASCEND_A3,
    WEFT_ASCEND_950
} weft_ascend_family;

extern weft_acl_functions weft_acl;
extern const weft_device_ops weft_acl_ops;

/* Loads `weft_acl`, which needs no NPU. */
weft_status weft_acl_load(void);

/* Also initialises ACL, unless the process has. It fails without an NPU. */
weft_status weft_acl_start(int *count);

/* These three need a successful start. The name is the chip's, such as "Ascend910B1". */
const char *weft_acl_chip(void);
weft_ascend_family weft_acl_family(void);

/* Fails unless weft supports the chip. */
weft_status weft_acl_check_chip(void);

/* Gets the device's default context, as torch_npu does. weft never resets a device. */
weft_status weft_acl_open(int device);
weft_status weft_acl_enter(int device, weft_device_saved *saved);
weft_status weft_acl_leave(weft_device_saved saved, weft_status status);

/* Adds ACL's text for this thread's recent failure to the last error, and returns `status`. */
weft_status weft_acl_explain(weft_status status);
weft_status weft_acl_check(const char *function, aclError result);

/* Calls a function of ACL's, and gives a status. */
#define WEFT_ACL(function, ...) weft_acl_check(#function, weft_acl.function(__VA_ARGS__))

#endif

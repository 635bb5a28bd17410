/* HCCL's functions, from whichever CANN the process has or finds. */
#ifndef WEFT_CCL_HCCL_LIBRARY_H
#define WEFT_CCL_HCCL_LIBRARY_H

#include "base/library.h"
#include "ccl/ccl.h"
#include "ccl/hccl/api.h"

#define WEFT_HCCL_FUNCTIONS(X)     \
    X(HcclGetErrorString)          \
    X(HcclGetCommConfigCapability) \
    X(HcclGetRootInfo)             \
    X(HcclCommInitRootInfoConfig)  \
    X(HcclGetCommAsyncError)       \
    X(HcclCommDestroy)             \
    X(HcclBroadcast)               \
    X(HcclReduce)                  \
    X(HcclAllReduce)               \
    X(HcclReduceScatter)           \
    X(HcclAllGather)               \
    X(HcclAlltoAll)                \
    X(HcclAlltoAllV)               \
    X(HcclSend)                    \
    X(HcclRecv)                    \
    X(HcclBatchSendRecv)

typedef struct weft_hccl_functions {
    WEFT_HCCL_FUNCTIONS(WEFT_SYMBOL_MEMBER)
    WEFT_SYMBOL_MEMBER(HcclAlltoAllVC) /* NULL in an old CANN */
} weft_hccl_functions;

extern weft_hccl_functions weft_hccl;
extern const weft_ccl_ops weft_hccl_ops;

/* HCCL has no version. `*features` stands in for one: twice the number of settings that a
 * communicator takes, plus one for HcclAlltoAllVC. */
weft_status weft_hccl_load(int *features);
weft_text weft_hccl_features_text(int features);

/* An error's message names `what`, and adds ACL's text for this thread's recent failure. */
weft_status weft_hccl_check(const char *what, HcclResult result);

/* Calls a function of HCCL's, and gives a status. */
#define WEFT_HCCL(function, ...) weft_hccl_check(#function, weft_hccl.function(__VA_ARGS__))

#endif

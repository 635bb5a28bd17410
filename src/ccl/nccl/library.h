/* NCCL's functions, from whichever version the process has or finds. */
#ifndef WEFT_CCL_NCCL_LIBRARY_H
#define WEFT_CCL_NCCL_LIBRARY_H

#include "base/library.h"
#include "ccl/ccl.h"
#include "ccl/nccl/api.h"

#define WEFT_NCCL_FUNCTIONS(X) \
    X(ncclGetVersion)          \
    X(ncclGetErrorString)      \
    X(ncclGetLastError)        \
    X(ncclGetUniqueId)         \
    X(ncclCommInitRankConfig)  \
    X(ncclCommGetAsyncError)   \
    X(ncclCommFinalize)        \
    X(ncclCommAbort)           \
    X(ncclGroupStart)          \
    X(ncclGroupEnd)            \
    X(ncclBroadcast)           \
    X(ncclReduce)              \
    X(ncclAllReduce)           \
    X(ncclReduceScatter)       \
    X(ncclAllGather)           \
    X(ncclSend)                \
    X(ncclRecv)

typedef struct weft_nccl_functions {
    WEFT_NCCL_FUNCTIONS(WEFT_SYMBOL_MEMBER)
    WEFT_SYMBOL_MEMBER(ncclAlltoAll)   /* NULL before 2.28.3 */
    WEFT_SYMBOL_MEMBER(ncclCommRevoke) /* NULL before 2.28.7 */
} weft_nccl_functions;

extern weft_nccl_functions weft_nccl_library;
extern const weft_ccl_ops weft_nccl_ops;

weft_status weft_nccl_load(int *version);
weft_text weft_nccl_version_text(int version);

/* The file from which NCCL was loaded. */
const char *weft_nccl_file(void);

/* ncclInProgress counts as success. An error's message names `what`, and adds NCCL's own text. */
weft_status weft_nccl_check(const char *what, ncclResult_t result);

/* Calls a function of NCCL's, and gives a status. */
#define WEFT_NCCL(function, ...) weft_nccl_check(#function, weft_nccl_library.function(__VA_ARGS__))

#endif

#include "backend/nccl/library.h"

#include "base/numbers.h"
#include "base/settings.h"

#include <pthread.h>

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 3)
_Static_assert(_Generic(&ncclAlltoAll, __typeof__(&ncclAllGather): true, default: false),
               "ncclAlltoAll has the type of ncclAllGather");
#endif

weft_nccl_functions weft_nccl_library;

/* Set once, by `load`. */
static weft_error failure;
static int loaded_version;

weft_status weft_nccl_check(const char *what, ncclResult_t result)
{
    if (result == ncclSuccess || result == ncclInProgress)
        return WEFT_OK;
    /* It ignores the communicator, and keeps one message for the process. */
    const char *detail = weft_nccl_library.ncclGetLastError(NULL);
    return weft_fail(WEFT_ERR_SYSTEM, "%s failed with NCCL error %d: %s%s%s", what, (int)result,
                     weft_nccl_library.ncclGetErrorString(result), *detail ? ": " : "", detail);
}

/* PyTorch loads its own NCCL under the usual name, so that name finds it, and no second one. */
static void load(void)
{
#define SYMBOL(name) WEFT_SYMBOL(weft_nccl_library, name)
    static const weft_symbol symbols[] = {
        {"ncclAlltoAll", (void *)&weft_nccl_library.ncclAlltoAll, .optional = true},
        WEFT_NCCL_FUNCTIONS(SYMBOL)};
    const char *file = weft_setting("WEFT_NCCL_LIBRARY");
    weft_status status =
        weft_library_load(file ? file : "libnccl.so.2", symbols, WEFT_COUNT_OF(symbols));

    if (status == WEFT_OK)
        status = WEFT_NCCL(ncclGetVersion, &loaded_version);
    if (loaded_version < NCCL_VERSION(2, 28, 3))
        weft_nccl_library.ncclAlltoAll = NULL;
    weft_error_keep(&failure, status);
}

weft_status weft_nccl_load(int *version)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load);
    *version = loaded_version;
    return weft_in("NCCL 2.14 or later is needed", weft_error_raise(&failure));
}

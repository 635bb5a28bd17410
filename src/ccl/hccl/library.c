#include "ccl/hccl/library.h"

#include "base/numbers.h"
#include "base/settings.h"
#include "device/acl/runtime.h"

#include <pthread.h>

weft_hccl_functions weft_hccl;

/* Set once, by `load`. */
static weft_error failure;
static int loaded_features;

static weft_status status_of(HcclResult result)
{
    if (result == HCCL_E_MEMORY || result == HCCL_E_OOM)
        return WEFT_ERR_RESOURCE;
    if (result == HCCL_E_REMOTE || (result >= HCCL_E_TCP_CONNECT && result <= HCCL_E_ROCE_TRANSFER))
        return WEFT_ERR_PEER_LOST;
    return result == HCCL_E_TIMEOUT ? WEFT_ERR_TIMEOUT : WEFT_ERR_SYSTEM;
}

weft_status weft_hccl_check(const char *what, HcclResult result)
{
    if (result == HCCL_SUCCESS)
        return WEFT_OK;
    const char *reason = weft_hccl.HcclGetErrorString(result);
    return weft_acl_explain(
        weft_fail(status_of(result), "%s failed with HCCL error %d: %s%s", what, (int)result,
                  reason ? reason : "unknown",
                  result == HCCL_E_TIMEOUT ? " (HCCL_CONNECT_TIMEOUT sets the limit)" : ""));
}

weft_text weft_hccl_features_text(int features)
{
    return weft_format("capability %d %s HcclAlltoAllVC", features / 2,
                       features % 2 ? "with" : "without");
}

static void load(void)
{
#define SYMBOL(name) WEFT_SYMBOL(weft_hccl, name)
    static const weft_symbol symbols[] = {
        {"HcclAlltoAllVC", (void *)&weft_hccl.HcclAlltoAllVC, .optional = true},
        WEFT_HCCL_FUNCTIONS(SYMBOL)};
    const char *named = weft_setting("WEFT_HCCL_LIBRARY");
    const weft_status status =
        weft_library_load(named ? named : "libhccl.so", symbols, WEFT_COUNT_OF(symbols));

    if (status == WEFT_OK)
        loaded_features =
            2 * (int)weft_hccl.HcclGetCommConfigCapability() + (weft_hccl.HcclAlltoAllVC != NULL);
    weft_error_keep(&failure, status);
}

weft_status weft_hccl_load(int *features)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load);
    *features = loaded_features;
    return weft_in("CANN 8.1 or later is needed", weft_error_raise(&failure));
}

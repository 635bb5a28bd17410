#include "device/acl/runtime.h"

#include "base/numbers.h"
#include "base/process.h"
#include "base/settings.h"

#include <fnmatch.h>
#include <stdatomic.h>

weft_acl_functions weft_acl;

/* Set once, by `load` and by `start`. */
static weft_error load_failure, start_failure;
static unsigned generation;
static uint32_t device_count;
static const char *chip;

static _Atomic(aclrtContext) contexts[WEFT_MAX_DEVICES];

weft_status weft_acl_explain(weft_status status)
{
    const char *detail = weft_acl.aclGetRecentErrMsg();
    return detail && *detail ? weft_fail(status, "%s: %s", weft_last_error(), detail) : status;
}

weft_status weft_acl_check(const char *function, aclError result)
{
    const bool is_exhausted = result == ACL_ERROR_RT_MEMORY_ALLOCATION ||
                              result == ACL_ERROR_RT_NO_EVENT_RESOURCE ||
                              result == ACL_ERROR_RT_NO_STREAM_RESOURCE;

    if (result == ACL_SUCCESS)
        return WEFT_OK;
    return weft_acl_explain(weft_fail(is_exhausted ? WEFT_ERR_RESOURCE : WEFT_ERR_SYSTEM,
                                      "%s failed with ACL error %d", function, result));
}

static void load(void)
{
#define SYMBOL(name) WEFT_SYMBOL(weft_acl, name)
    static const weft_symbol symbols[] = {
        {"aclrtValueWait", (void *)&weft_acl.aclrtValueWait, .optional = true},
        {"aclrtValueWrite", (void *)&weft_acl.aclrtValueWrite, .optional = true},
        WEFT_ACL_FUNCTIONS(SYMBOL)};
    const char *named = weft_setting("WEFT_ACL_LIBRARY");

    weft_error_keep(&load_failure, weft_library_load(named ? named : "libascendcl.so", symbols,
                                                     WEFT_COUNT_OF(symbols)));
    /* CANN plans to retire the first name for this one. */
    if (load_failure.status != WEFT_OK && !named &&
        weft_library_load("libacl_rt.so", symbols, WEFT_COUNT_OF(symbols)) == WEFT_OK)
        load_failure.status = WEFT_OK;
    if (!weft_acl.aclrtValueWrite)
        weft_acl.aclrtValueWait = NULL;
}

weft_status weft_acl_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load);
    return weft_error_raise(&load_failure);
}

static weft_status find_devices(void)
{
    WEFT_TRY(weft_acl_load());
    const aclError result = weft_acl.aclInit(NULL);
    if (result == ACL_ERROR_REPEAT_INITIALIZE)
        weft_acl.aclGetRecentErrMsg(); /* which clears the message */
    else
        WEFT_TRY(weft_acl_check("aclInit", result));
    WEFT_TRY(WEFT_ACL(aclrtGetDeviceCount, &device_count));
    if (device_count == 0 || !(chip = weft_acl.aclrtGetSocName()))
        return weft_fail(WEFT_ERR_SYSTEM, "ACL lists none");
    return WEFT_OK;
}

static void start(void)
{
    generation = weft_process_generation();
    weft_error_keep(&start_failure, find_devices());
}

weft_status weft_acl_start(int *count)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, start);
    WEFT_TRY(weft_error_raise(&start_failure));
    if (generation != weft_process_generation())
        return weft_fail(WEFT_ERR_FORKED, "ACL cannot be used in a fork of a process that used it");
    *count = (int)device_count;
    return WEFT_OK;
}

const char *weft_acl_chip(void)
{
    return chip;
}

/* Plain "Ascend910B" is a first-generation 910. */
weft_ascend_family weft_acl_family(void)
{
    static const char *const patterns[] = {[WEFT_ASCEND_A2] = "Ascend910B[1-9]*",
                                           [WEFT_ASCEND_A3] = "Ascend910_93*",
                                           [WEFT_ASCEND_950] = "Ascend950*"};

    for (weft_ascend_family each = WEFT_ASCEND_A2; each <= WEFT_ASCEND_950; each++)
        if (fnmatch(patterns[each], chip, 0) == 0)
            return each;
    return WEFT_ASCEND_UNSUPPORTED;
}

weft_status weft_acl_check_chip(void)
{
    if (weft_acl_family() != WEFT_ASCEND_UNSUPPORTED)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID,
                     "the NPU is an %s, but must be an A2, an A3 or a 950, which can abort the "
                     "stream of a failed call",
                     chip);
}

static aclrtContext current_context(void)
{
    aclrtContext context;

    if (weft_acl.aclrtGetCurrentContext(&context) == ACL_SUCCESS)
        return context;
    weft_acl.aclGetRecentErrMsg();
    return NULL;
}

/* ACL cannot leave a thread without a context again, so such a thread keeps weft's. */
static void restore(aclrtContext previous)
{
    if (previous)
        weft_acl.aclrtSetCurrentContext(previous);
}

/* Each aclrtSetDevice raises a count, so it is called once. */
static weft_status get_context(int device)
{
    if (atomic_load(&contexts[device]))
        return WEFT_OK;
    aclrtContext previous = current_context(), context;
    WEFT_TRY(WEFT_ACL(aclrtSetDevice, device));
    const weft_status status = WEFT_ACL(aclrtGetCurrentContext, &context);
    if (status == WEFT_OK)
        atomic_store(&contexts[device], context);
    restore(previous);
    return status;
}

weft_status weft_acl_open(int device)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

    WEFT_TRY(weft_acl_check_chip());
    pthread_mutex_lock(&lock);
    const weft_status status = get_context(device);
    pthread_mutex_unlock(&lock);
    return status;
}

/* In relaxed mode, weft's calls cannot invalidate a graph that some thread is capturing. */
weft_status weft_acl_enter(int device, weft_device_saved *saved)
{
    aclmdlRICaptureMode mode = ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
    aclrtContext own = atomic_load(&contexts[device]), previous = current_context();

    if (previous != own)
        WEFT_TRY(WEFT_ACL(aclrtSetCurrentContext, own));
    weft_acl.aclmdlRICaptureThreadExchangeMode(&mode);
    *saved = (weft_device_saved){previous != own ? previous : NULL, (int)mode};
    return WEFT_OK;
}

weft_status weft_acl_leave(weft_device_saved saved, weft_status status)
{
    weft_acl.aclmdlRICaptureThreadExchangeMode(
        &(aclmdlRICaptureMode){(aclmdlRICaptureMode)saved.capture_mode});
    restore(saved.context);
    return status;
}

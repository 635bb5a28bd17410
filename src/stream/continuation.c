#include "base/numbers.h"
#include "stream/serial_order.h"

#include <weft/continuation.h>

#include <stdlib.h>

struct weft_continuation {
    weft_serial_entry entry;
};

static weft_status create(const char *name, weft_work *after, weft_continuation **continuation)
{
    if (!continuation)
        return weft_fail(WEFT_ERR_INVALID, "continuation is NULL");
    *continuation = NULL;
    if (!name)
        return weft_fail(WEFT_ERR_INVALID, "name is NULL");
    WEFT_TRY(after ? weft_work_check(after) : WEFT_OK);
    if (!(*continuation = weft_calloc(sizeof **continuation, "a continuation")))
        return WEFT_ERR_RESOURCE;
    weft_serial_add_callback(&(*continuation)->entry, weft_hash_text(0, name), after, false);
    return WEFT_OK;
}

weft_status weft_continuation_create(const char *name, weft_work *after,
                                     weft_continuation **continuation)
{
    return weft_in("continuation_create", create(name, after, continuation));
}

weft_status weft_continuation_run(weft_continuation *continuation, weft_function *function,
                                  void *context)
{
    if (!continuation || !function)
        return weft_fail(WEFT_ERR_INVALID, "continuation_run: %s is NULL",
                         continuation ? "function" : "continuation");
    weft_serial_entry *outer = weft_serial_enter(&continuation->entry);
    const weft_status status = function(context);
    weft_serial_enter(outer);
    return status;
}

void weft_continuation_release(weft_continuation *continuation)
{
    if (continuation)
        weft_serial_remove(&continuation->entry);
    free(continuation);
}

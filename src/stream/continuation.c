#include "base/numbers.h"
#include "base/process.h"
#include "stream/places.h"

#include <weft/continuation.h>

#include <stdlib.h>

struct weft_continuation {
    weft_place place;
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
    weft_place_take_for_callback(&(*continuation)->place, weft_hash_text(0, name), after, false);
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
    weft_place *outer = weft_place_enter(&continuation->place);
    const weft_status status = function(context);
    weft_place_enter(outer);
    return status;
}

void weft_continuation_release(weft_continuation *continuation)
{
    if (continuation)
        weft_place_leave(&continuation->place);
    free(continuation);
}

#include "group/staging.h"

#include "base/inlining.h"

#include <weft/staging.h>

atomic_int weft_threads_with_staging;
static _Thread_local weft_staging next;

static bool is_set(const weft_staging *staging)
{
    return staging->copy_in || staging->copy_out;
}

void weft_stage_next_call(weft_function *copy_in, weft_function *copy_out, void *context)
{
    const bool was_set = is_set(&next);

    next = (weft_staging){copy_in, copy_out, context};
    if (is_set(&next) != was_set)
        atomic_fetch_add(&weft_threads_with_staging, was_set ? -1 : 1);
}

WEFT_SLOW_PATH bool weft_staging_take(weft_staging *staging)
{
    *staging = next;
    weft_stage_next_call(NULL, NULL, NULL);
    return is_set(staging);
}

weft_status weft_staging_begin(weft_staging *staging, const weft_stream *stream,
                               const weft_stream_deps *deps, bool is_blocking)
{
    /* A blocking call from a function on the stream runs inside that function. */
    const bool is_first =
        !weft_stream_has_tasks(stream) || (is_blocking && weft_stream_is_current(stream));

    if (weft_stream_deps_gpu(deps))
        return weft_fail(WEFT_ERR_INVALID,
                         "the call is staged, but its buffers are on an accelerator");
    return is_first && deps->count == 0 ? weft_staging_copy_in(staging) : WEFT_OK;
}

weft_status weft_staging_copy_in(weft_staging *staging)
{
    weft_function *copy_in = staging->copy_in;

    staging->copy_in = NULL;
    return copy_in ? weft_in("copying in", copy_in(staging->context)) : WEFT_OK;
}

/* A failure breaks the group, because later calls would read and send the stale values. */
weft_status weft_staging_copy_out(const weft_staging *staging, weft_group *group,
                                  const char *operation)
{
    const weft_status status = staging->copy_out ? staging->copy_out(staging->context) : WEFT_OK;

    return status == WEFT_OK
               ? WEFT_OK
               : weft_group_break(group, operation, weft_in("copying out", WEFT_ERR_ABORTED));
}

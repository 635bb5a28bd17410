/* The copies that weft_stage_next_call puts around a call. */
#ifndef WEFT_GROUP_STAGING_H
#define WEFT_GROUP_STAGING_H

#include "group/order.h"

typedef struct weft_staging {
    weft_function *copy_in, *copy_out;
    void *context;
} weft_staging;

/* While this is 0, calls skip the look-up of thread-local storage, which is a function call. */
extern atomic_int weft_threads_with_staging;

static inline bool weft_staging_may_be_set(void)
{
    return atomic_load_explicit(&weft_threads_with_staging, memory_order_relaxed) != 0;
}

/* Takes the copy functions that this thread has set. False if there are none. */
bool weft_staging_take(weft_staging *staging);

/* For a call that is about to go to `stream`: copies in now, unless earlier work is pending. */
weft_status weft_staging_begin(weft_staging *staging, const weft_stream *stream,
                               const weft_stream_deps *deps, bool is_blocking);

/* Each runs its copy function, unless that is unset or has run. */
weft_status weft_staging_copy_in(weft_staging *staging);
weft_status weft_staging_copy_out(const weft_staging *staging, weft_group *group,
                                  const char *operation);

#endif

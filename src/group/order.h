/* Ordering a call against its buffers' streams and against the caller. */
#ifndef WEFT_GROUP_ORDER_H
#define WEFT_GROUP_ORDER_H

#include "group/group.h"

/* The streams on which a call's buffers depend. */
typedef struct weft_stream_deps {
    bool caller; /* some buffer has no stream */
    size_t count;
    weft_stream *streams[WEFT_MAX_CALL_STREAMS];
} weft_stream_deps;

static inline void weft_stream_deps_init(weft_stream_deps *deps)
{
    deps->caller = false;
    deps->count = 0;
}

weft_status weft_stream_deps_add(weft_stream_deps *deps, weft_buffer buffer);

/* All the streams are on one device. */
static inline bool weft_stream_deps_gpu(const weft_stream_deps *deps)
{
    return deps->count > 0 && weft_stream_is_gpu(deps->streams[0]);
}

/* Whether the caller of a call without `work` waits for it. */
static inline bool weft_stream_deps_block(const weft_stream_deps *deps)
{
    return deps->caller || deps->count == 0;
}

/* The first member of a call's entry in one of the group's streams. */
typedef struct weft_queued_op {
    weft_task task;
    weft_group *group;
    weft_work *inputs[WEFT_MAX_CALL_STREAMS];
} weft_queued_op;

/* Queues the operation behind the work on `deps`. After a failure the caller still owns `self`. */
weft_status weft_queued_op_push(weft_queued_op *self, weft_stream *stream,
                                const weft_stream_deps *deps);

/* Waits for those streams, and then begins the work. After a failure, which includes cancelled
 * work, the call must refuse with this thread's last error. */
weft_status weft_queued_op_await_inputs(weft_queued_op *self, weft_stream *stream);

/* If `status` is a failure, reports it as that of the work that `operation` depends on. */
weft_status weft_order_report_input(weft_group *group, const char *operation, weft_status status);

/* As weft_group_break, but an interrupted call fails with WEFT_ERR_INTERRUPTED. */
weft_status weft_group_fail_call(weft_group *group, const char *operation, weft_status status);

/* Gives `handle` to the caller if `work` is set. Otherwise the streams of `deps` wait for the
 * handle, and so does the caller if a buffer has no stream. */
weft_status weft_order_after(weft_group *group, const char *operation, const weft_stream_deps *deps,
                             weft_work *handle, weft_work **work);

/* Fails if the caller would wait for `stream` while running on it. */
weft_status weft_order_check(const weft_stream_deps *deps, const weft_stream *stream,
                             weft_work *const *work);

#endif

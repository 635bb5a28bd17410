/* Waiting for work or for a stream, with deadlock detection. */
#ifndef WEFT_STREAM_AWAIT_H
#define WEFT_STREAM_AWAIT_H

#include "stream/stream.h"

struct weft_await {
    /* What is awaited: `work`, or else the first `tasks` tasks that `stream` has had. */
    weft_work *work;
    weft_stream *stream;
    uint64_t tasks;

    uint64_t timeout_ms; /* 0: none */
    /* The caller chose the timeout, and so may go on afterwards and unblock other waits. */
    bool is_own_timeout;
    bool uninterruptible;
    /* Optional: the call that needs this wait. The wait succeeds once that call is cancelled. */
    weft_work *dependent;
    /* Optional: the stream that waits. The wait fails once its group is broken or destroyed. */
    weft_stream *waiter;

    /* The rest starts as zero. */
    weft_status failure; /* of `waiter` or of the search, as opposed to a timeout or an interrupt */
    uint64_t priority;   /* in a deadlock, the wait with the lowest fails */
    bool is_timing;      /* this wait has set the work's `waiting_since` */
    bool blocks_main_thread;
};

/* Succeeds when the work has ended, even with an error. Fails as weft_wait does, or with
 * - the failure of `waiter`'s group;
 * - WEFT_ERR_INVALID if the awaited task depends on the calling thread;
 * - a group's first cause, if a function goes on holding the stream of that broken group. */
weft_status weft_await_run(weft_await *self);

/* For weft_work_wait and weft_stream_wait. A timeout of 0 means the group's, or the default. */
weft_status weft_await_for_caller(weft_await *self, uint64_t timeout_ms);

#endif

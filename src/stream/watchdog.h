/* The watchdog of a group's stream. The stream's thread cannot end queued calls while it runs a
 * user's function, or a call with a longer timeout. So a second thread starts when either first
 * happens. That thread breaks the group when a call has been held up for its timeout, and cancels
 * the queued calls of a group that is broken or being destroyed. */
#ifndef WEFT_STREAM_WATCHDOG_H
#define WEFT_STREAM_WATCHDOG_H

#include "base/error.h"
#include "base/wait.h"

#include <weft/buffer.h>

#include <pthread.h>

typedef struct weft_watchdog {
    bool started; /* under the stream's lock */
    pthread_t thread;
    atomic_bool stopping;
    weft_eventcount eventcount;
    /* The number of a task that still ran a second after the group broke. Publishes `cause`. */
    _Atomic uint64_t stuck_task;
    weft_error cause;
} weft_watchdog;

/* Under the stream's lock: starts the watchdog, unless it is running. */
weft_status weft_watchdog_start(weft_stream *stream);

/* For the stream's thread, as it ends. */
void weft_watchdog_stop(weft_stream *stream);

/* Fails with the group's first cause if a function holds the stream and waits should give up. */
weft_status weft_watchdog_check(const weft_stream *stream);

#endif

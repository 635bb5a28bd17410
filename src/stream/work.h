/* The inside of a work handle. */
#ifndef WEFT_STREAM_WORK_H
#define WEFT_STREAM_WORK_H

#include "base/error.h"
#include "base/wait.h"
#include "stream/cuda.h"

#include <weft/stream.h>

typedef struct weft_listener weft_listener;

struct weft_work {
    atomic_int references;
    atomic_bool done;    /* publishes `error` and `sender` */
    atomic_bool begun;   /* a group's work may have touched its buffers */
    atomic_bool awaited; /* somebody has waited for it */
    unsigned generation;
    bool self_timed;           /* it has a deadline of its own, as a group's work has */
    const weft_stream *stream; /* the one that must get to it, if any */
    weft_cuda_event *event;    /* where it ends on a GPU, if it does */
    int sender;
    weft_bell bell;
    _Atomic(weft_listener *) listeners; /* newest first */
    weft_error error;
};

/* The caller holds the only reference. */
weft_status weft_work_create(const weft_stream *stream, bool self_timed, weft_work **work);

/* Fails unless `work` is one that this process may use. */
weft_status weft_work_check(const weft_work *work);

weft_work *weft_work_retain(weft_work *work);

/* Frees a work, or NULL, that nobody else has seen, whatever references it counts. */
void weft_work_discard(weft_work *work);

/* Ends the work, once. It takes over the reference of whoever did the work. */
void weft_work_finish(weft_work *work, const weft_error *error);

/* For a weft_waiter on `work->bell`. */
weft_poll weft_work_poll(void *work);

/* Waits for work that is certain to end, because its group has been broken for instance. */
void weft_work_join(weft_work *work);

#endif

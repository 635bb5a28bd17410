/* The inside of a stream: a queue of tasks and the thread that runs them. */
#ifndef WEFT_STREAM_STREAM_H
#define WEFT_STREAM_STREAM_H

#include "stream/work.h"

#include <weft/stream.h>

#include <pthread.h>

/* The first member of a heap block, which the stream frees once the task has run. */
typedef struct weft_task {
    struct weft_task *next;
    /* Its status ends `work`, if there is one. */
    weft_status (*run)(struct weft_task *task, weft_stream *stream);
    weft_work *work;
} weft_task;

/* A group, as its streams know it. A failure of `watch` ends their wait for other work. */
typedef struct weft_stream_owner {
    weft_status (*watch)(void *group, uint64_t waiting_since);
    void *group;
} weft_stream_owner;

struct weft_stream {
    /* Twice the unfinished tasks, plus one while a caller has claimed the stream. */
    _Atomic uint64_t load;
    _Atomic uint64_t finished;     /* tasks, ever */
    _Atomic int64_t id;            /* 0 once released */
    atomic_bool closing;           /* its group is being destroyed: wait for nothing more */
    _Atomic(const void *) claimer; /* tells its thread from any other */
    weft_bell has_work, has_finished;
    weft_priority priority;
    unsigned generation;
    weft_stream_owner owner; /* zero for the caller's own */

    /* These stay with it in the pool. On the host there is only the device. */
    weft_cuda_stream cuda;
    bool wraps;           /* the CUDA stream is the caller's */
    weft_cuda_gate *gate; /* made on first use, under the lock */
    _Atomic uint32_t tickets;

    pthread_mutex_t lock; /* guards the rest */
    weft_task *first, *last;
    uint64_t queued; /* tasks, ever */
    bool started;
    pthread_t thread;
    weft_error failure;
    atomic_bool failure_is_input; /* it did not come from a collective on this stream */

    weft_stream *next; /* in the pool's lists, under the process lock */
};

static inline bool weft_stream_is_gpu(const weft_stream *stream)
{
    return stream->cuda.device != WEFT_HOST;
}

/* Fails unless `stream` is one that this process may use. */
weft_status weft_stream_check(const weft_stream *stream);

/* Fails unless `device` exists and there is a place to put its stream. */
weft_status weft_stream_check_request(int device, weft_stream *const *stream);

/* Fails if WEFT_MAX_QUEUED tasks wait. Pushing works up to twice that, so that refusals fit. */
weft_status weft_stream_check_room(const weft_stream *stream);

/* On success the stream owns `task`, and its reference to `task->work`. */
weft_status weft_stream_push(weft_stream *stream, weft_task *task);

/* Takes the turn of an idle stream, to run something on the calling thread. */
bool weft_stream_claim(weft_stream *stream);
void weft_stream_unclaim(weft_stream *stream);

/* Whether this thread has the claim, and has come back in through the interrupt check. */
bool weft_stream_is_claimed_here(const weft_stream *stream);

/* Whether the caller is a function running on `stream`. */
bool weft_stream_is_current(const weft_stream *stream);

/* Fails with what has stuck to the stream, if anything. */
weft_status weft_stream_check_failure(weft_stream *stream);

/* Fails if the stream's own functions, or work that it waited for, have failed. A failed collective
 * does not count: after a mismatch the group's next one runs. */
weft_status weft_stream_check_input(weft_stream *stream);

/* Makes this thread's last error stick, unless an earlier one does. */
void weft_stream_stick(weft_stream *stream, weft_status status, bool is_input);

/* For a group: a stream that only weft_stream_close releases. */
weft_status weft_stream_open(int device, weft_priority priority, weft_stream_owner owner,
                             weft_stream **stream);

/* Ends the stream's waits, skips its functions and returns when its tasks are through. */
void weft_stream_close(weft_stream *stream);

/* Between queue.c and pool.c. Retiring lets the thread, if any, finish and then recycle. */
void weft_stream_retire(weft_stream *stream, bool join);
void weft_stream_recycle(weft_stream *stream);

#endif

/* A stream: a queue of tasks, and the thread that runs them. Any thread may push. A thread "holds"
 * the stream if it is the stream's thread, or has claimed the stream. */
#ifndef WEFT_STREAM_STREAM_H
#define WEFT_STREAM_STREAM_H

#include "base/list.h"
#include "stream/watchdog.h"
#include "stream/work.h"

#include <weft/stream.h>

#include <pthread.h>

typedef struct weft_await weft_await;

/* The first member of a heap block, which the stream frees once the task has run. */
typedef struct weft_task {
    /* The status ends `work`, if there is any, unless the task `only_starts` the work. */
    weft_status (*run)(struct weft_task *task, weft_stream *stream);
    weft_work *work;
    bool only_starts;
    bool is_function;  /* a user's function, which may take any time */
    bool is_claimable; /* by weft_stream_claim_first */
    /* The work that the task will wait for. */
    weft_work *const *inputs;
    size_t input_count;
    /* For a group's call. A user's tasks have no timeout. */
    const char *operation;
    uint64_t timeout_ms;

    /* Under the stream's lock. */
    struct weft_task *next;
    _Atomic uint64_t number; /* from 1; 0 until it is queued */
    bool has_run;            /* through weft_stream_run_ahead */
    uint64_t blocked_since;
} weft_task;

static inline bool weft_task_is_pending_call(const weft_task *task)
{
    return task->timeout_ms != 0 && !task->has_run && task->work && !weft_work_done(task->work);
}

/* The group that owns a stream. */
typedef struct weft_stream_owner {
    void *group;
    const _Atomic uint64_t *timeout_ms;
    /* Fails with the first cause if the group is broken. */
    weft_status (*check)(void *group);
    /* Breaks the group with this thread's last error, and returns the first cause. */
    weft_status (*fail)(void *group, const char *operation, weft_status status);
} weft_stream_owner;

/* A stream's state in the search for a deadlock. */
typedef struct weft_stream_search {
    uint64_t number; /* of the search that set the other fields */
    uint64_t tasks;  /* that must finish */
    bool is_pending;
    weft_stream *next;
} weft_stream_search;

enum { WEFT_LOAD_CLAIMED = 1, WEFT_LOAD_ONE_TASK = 2 };

struct weft_stream {
    _Atomic uint64_t load;         /* the claim, if any, plus the unfinished tasks */
    _Atomic uint64_t finished;     /* tasks, ever */
    _Atomic int64_t id;            /* 0 once released */
    atomic_bool closing;           /* the group is being destroyed, so all waits end */
    _Atomic(const void *) claimer; /* identifies the claiming thread */
    weft_eventcount has_work, has_finished;
    weft_priority priority;
    unsigned generation;
    weft_stream_owner owner; /* zero for a user's stream */

    uint64_t last_sequence; /* of the last collective run; written by the holder */

    /* Written only by the thread that runs a task. */
    _Atomic uint64_t calls_begun;        /* tasks with a timeout, ever */
    _Atomic uint64_t running_timeout_ms; /* of the last task begun */
    atomic_bool in_function;
    weft_watchdog watchdog;

    /* These survive in the pool. A host stream has only `native.device`. */
    weft_device_stream native;
    bool wraps;                               /* the native stream is the user's */
    weft_host_flag *flag;                     /* made on first use, under the lock */
    _Atomic uint32_t flag_target, flag_value; /* the last awaited, and the last signalled */

    pthread_mutex_t lock; /* guards the rest */
    weft_task *first, *last;
    uint64_t queued;             /* tasks, ever */
    uint64_t longest_timeout_ms; /* of the tasks since the queue was last empty */
    bool started;
    pthread_t thread;
    weft_error failure;
    weft_error late_failure;      /* the first since weft_stream_finish began */
    atomic_bool failure_is_input; /* `failure` did not come from a collective on this stream */

    /* Under the process lock. */
    const weft_await *wait; /* of the stream's thread, after 50 ms */
    weft_stream_search search;
    weft_link link; /* in the pool's lists */
};

static inline bool weft_stream_is_gpu(const weft_stream *stream)
{
    return stream->native.device != WEFT_HOST;
}

/* 0 for a stream that is not a group's. */
static inline uint64_t weft_stream_group_timeout(const weft_stream *stream)
{
    return stream->owner.group ? atomic_load(stream->owner.timeout_ms) : 0;
}

/* Fails if the stream's group is being destroyed. */
weft_status weft_stream_check_open(const weft_stream *stream);

/* The same, and also if the group is broken. It fits weft_event_await's `watch`. */
weft_status weft_stream_check_group(void *stream);

/* Whether any task is queued or running. */
bool weft_stream_has_tasks(const weft_stream *stream);

/* Fails unless `stream` is one that this process may use. */
weft_status weft_stream_check(const weft_stream *stream);

/* Fails if `device` can be no device's number, or `stream` is NULL. */
weft_status weft_stream_check_request(int device, weft_stream *const *stream);

/* Fails if WEFT_MAX_QUEUED tasks wait. Pushing works up to twice that, so that refusals fit. */
weft_status weft_stream_check_room(const weft_stream *stream);

/* On success the stream owns `task`, and its reference to `task->work`. */
weft_status weft_stream_push(weft_stream *stream, weft_task *task);

/* For the stream's holder: runs a queued task now, through `run`, and returns its status. */
weft_status weft_stream_run_ahead(weft_stream *stream, weft_task *task,
                                  weft_status (*run)(weft_task *task, weft_stream *stream));

/* Ends the queued calls with this thread's last error. Their tasks stay, and run as refusals. */
void weft_stream_cancel_calls(weft_stream *stream, weft_status status);

/* Claims an idle stream, to run a call on the calling thread. */
bool weft_stream_claim(weft_stream *stream);
void weft_stream_unclaim(weft_stream *stream);

/* For a waiter: claims the stream and returns its first task, if that is claimable and no task is
 * running. The claimer may then run that task. Otherwise it stays queued. */
weft_task *weft_stream_claim_first(weft_stream *stream);
void weft_stream_run_first(weft_stream *stream);

/* Whether this thread has the claim, which means that a signal handler has re-entered weft. */
bool weft_stream_is_claimed_here(const weft_stream *stream);

/* The stream whose thread this is, or NULL. */
extern _Thread_local weft_stream *weft_current_stream;

/* Whether the caller is a function running on `stream`, which may be NULL. */
bool weft_stream_is_current(const weft_stream *stream);

/* Fails with the stream's sticky error, if any. */
weft_status weft_stream_check_failure(weft_stream *stream);

/* Fails if the stream's functions, or work that the stream waited for, have failed. A failed
 * collective does not count, because the group stays usable after a mismatch. */
weft_status weft_stream_check_input(weft_stream *stream);

/* Makes this thread's last error the sticky error, unless the stream has one. */
void weft_stream_set_sticky_error(weft_stream *stream, weft_status status, bool is_input);

/* As weft_stream_acquire, with the table of a device that is open. */
weft_status weft_stream_acquire_on(const weft_device_ops *ops, int device, weft_priority priority,
                                   weft_stream **stream);

/* Wraps a caller's own stream. `owner` is zero, or as below. */
weft_status weft_stream_wrap(weft_device_stream native, weft_stream_owner owner,
                             weft_stream **stream);

/* For a group: a stream that only weft_stream_close releases. */
weft_status weft_stream_open(const weft_device_ops *ops, int device, weft_priority priority,
                             weft_stream_owner owner, weft_stream **stream);

/* Waits as weft_stream_wait does, but returns only a failure that comes meanwhile. */
weft_status weft_stream_finish(weft_stream *stream, uint64_t timeout_ms);

/* Ends the stream's waits, and makes it skip its functions and cancel its calls. */
void weft_stream_begin_closing(weft_stream *stream);

/* Then waits for the tasks. False if a function does not return; the calls have ended even so. */
bool weft_stream_drain(weft_stream *stream);

/* Begins closing, and returns when the tasks have ended, however long they take. */
void weft_stream_close(weft_stream *stream);

/* As weft_stream_release, but waits this long for a device's stream to become idle. Its thread
 * polls the device until then, which a framework may shut down once the groups are closed. */
void weft_stream_release_idle(weft_stream *stream, uint64_t timeout_ms);

/* Retiring lets the stream's thread, if any, finish. Recycling then pools the stream. */
void weft_stream_retire(weft_stream *stream, bool join);
void weft_stream_recycle(weft_stream *stream);

#endif

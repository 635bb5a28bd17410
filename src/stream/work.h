/* A work handle's state. Any thread may call; there is no lock. */
#ifndef WEFT_STREAM_WORK_H
#define WEFT_STREAM_WORK_H

#include "base/error.h"
#include "base/process.h"
#include "base/wait.h"
#include "device/device.h"
#include "stream/callback_queue.h"

#include <weft/stream.h>

/* Cancelled work has ended without its task, so the task must not touch the buffers. */
typedef enum weft_stage { WEFT_WORK_QUEUED, WEFT_WORK_BEGUN, WEFT_WORK_CANCELLED } weft_stage;

/* An internal reaction to the end of work. The hook runs on the thread that ends the work, perhaps
 * under a back end's lock, and before any wait for the work returns. */
typedef struct weft_end_hook {
    void (*run)(struct weft_end_hook *self, weft_status status);
} weft_end_hook;

struct weft_work {
    atomic_int references;
    _Atomic weft_stage stage;
    atomic_bool done;               /* publishes `error` and `sender` */
    atomic_bool awaited;            /* somebody has waited for it */
    _Atomic uint64_t waiting_since; /* the start of a wait that has lasted 50 ms, or 0 */
    atomic_bool launched;           /* on a GPU: the caller's thread has finished launching */
    unsigned generation;
    bool self_timed;           /* the work has its own deadline, as a group's work has */
    uint64_t group_timeout_ms; /* for a function or a record on a group's stream; or else 0 */
    /* The stream that has yet to run the work's task, if any, and that task's number. */
    _Atomic(weft_stream *) stream;
    _Atomic uint64_t task_number;
    /* For a group's call: the group, and a successful collective's sequence number. */
    void *group;
    _Atomic uint64_t sequence;
    /* Optional: what a caller does to advance the work before it waits. */
    void (*progress)(weft_work *work);
    weft_device_event *event; /* marks the end of work on a GPU */
    int sender;
    weft_eventcount eventcount;
    _Atomic(weft_callback_node *) callbacks; /* newest first */
    _Atomic(weft_end_hook *) hook;
    weft_error error;
};

/* The caller holds the only reference. */
weft_status weft_work_create(bool self_timed, weft_work **work);

/* Fails unless `work` is one that this process may use. */
static inline weft_status weft_work_check(const weft_work *work)
{
    if (!work)
        return weft_fail(WEFT_ERR_INVALID, "work is NULL");
    return weft_process_check(work->generation, "work handle");
}

weft_work *weft_work_retain(weft_work *work);

/* Frees work that no other thread has seen, whatever its reference count. Ignores NULL. */
void weft_work_discard(weft_work *work);

/* Sets the work's one hook, or runs it now if the work has ended. */
void weft_work_hook(weft_work *work, weft_end_hook *hook);

/* Pushes a reserved node to its queue when the work has ended, after the nodes added earlier. */
void weft_work_add_callback(weft_work *work, weft_callback_node *node);

/* Takes the right to use the work's buffers. For cancelled work this fails with the reason. */
weft_status weft_work_begin(weft_work *work);

/* Ends the work with `error` unless the work has begun, and says whether it did. */
bool weft_work_cancel(weft_work *work, const weft_error *error);

/* Ends the work, unless it has been cancelled, and releases the caller's reference. */
void weft_work_finish(weft_work *work, const weft_error *error);

/* Waits for work that is certain to end, for instance because its group is broken. */
void weft_work_join(weft_work *work);

/* The same, but it gives up after `timeout_ms` (0: never). */
void weft_work_join_within(weft_work *work, uint64_t timeout_ms);

#endif

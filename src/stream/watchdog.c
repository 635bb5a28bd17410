#include "base/process.h"
#include "stream/stream.h"

/* A function usually returns soon after its group breaks, so waits give it a grace period. */
enum { INTERVAL_MS = 50, GRACE_MS = 1000 };

/* What the thread keeps between inspections. A time of 0 means "not yet". */
typedef struct watchdog_state {
    weft_stream *stream;
    uint64_t calls_begun;
    uint64_t closing_since, broken_since;
} watchdog_state;

static bool has_lasted(uint64_t *since, uint64_t now, uint64_t ms)
{
    if (*since == 0)
        *since = now;
    return now >= weft_after(*since, ms);
}

/* Each call that begins restarts the clocks of the calls behind it. */
static weft_status check_queued_calls(watchdog_state *self, uint64_t now, const char **operation)
{
    weft_stream *stream = self->stream;
    const uint64_t running_ms = atomic_load(&stream->running_timeout_ms);
    const bool has_advanced = self->calls_begun != atomic_load(&stream->calls_begun);

    self->calls_begun = atomic_load(&stream->calls_begun);
    for (weft_task *task = stream->first; task; task = task->next) {
        if (has_advanced)
            task->blocked_since = 0;
        if (!weft_task_is_pending_call(task) ||
            (running_ms != 0 && running_ms <= task->timeout_ms) ||
            !has_lasted(&task->blocked_since, now, task->timeout_ms))
            continue;
        *operation = task->operation;
        return weft_fail(WEFT_ERR_TIMEOUT, "it timed out after %g s, queued behind %s",
                         (double)task->timeout_ms / 1000,
                         running_ms != 0 ? "a call with a longer timeout"
                                         : "a function or other work on the group's stream");
    }
    return WEFT_OK;
}

static void enforce_timeouts(watchdog_state *self, uint64_t now)
{
    weft_stream *stream = self->stream;
    const uint64_t timeout_ms = weft_stream_group_timeout(stream);
    const char *operation = "destroying the group";

    pthread_mutex_lock(&stream->lock);
    weft_status status = check_queued_calls(self, now, &operation);
    pthread_mutex_unlock(&stream->lock);
    if (status == WEFT_OK && atomic_load(&stream->closing) &&
        has_lasted(&self->closing_since, now, timeout_ms))
        status = weft_fail(WEFT_ERR_TIMEOUT, "a function on its stream did not return within %g s",
                           (double)timeout_ms / 1000);
    if (status != WEFT_OK)
        stream->owner.fail(stream->owner.group, operation, status);
}

static void inspect(watchdog_state *self)
{
    weft_stream *stream = self->stream;
    weft_watchdog *watchdog = &stream->watchdog;
    const uint64_t now = weft_now(), finished = atomic_load(&stream->finished);

    /* A caller runs a call, which has its own timeout. */
    if (atomic_load(&stream->claimer))
        return;
    enforce_timeouts(self, now);
    /* A running call ends by itself when the group breaks, and so do the calls behind it. */
    if (atomic_load(&stream->running_timeout_ms) != 0)
        return;

    const weft_status broken = stream->owner.check(stream->owner.group);
    if (broken != WEFT_OK && watchdog->cause.status == WEFT_OK)
        weft_error_keep(&watchdog->cause, broken);
    const weft_status status = broken != WEFT_OK ? broken : weft_stream_check_open(stream);
    if (status != WEFT_OK)
        weft_stream_cancel_calls(stream, status);
    if (broken != WEFT_OK && has_lasted(&self->broken_since, now, GRACE_MS))
        atomic_store(&watchdog->stuck_task, finished + 1);
}

static weft_poll poll_busy(void *context)
{
    weft_stream *stream = context;
    return weft_stream_has_tasks(stream) ? WEFT_POLL_DONE
                                         : weft_poll_flag(&stream->watchdog.stopping);
}

static void *run_watchdog(void *context)
{
    weft_stream *stream = context;
    watchdog_state self = {stream};

    weft_wait_set_background();
    while (!atomic_load(&stream->watchdog.stopping)) {
        weft_wait(
            &(weft_waiter){.poll = poll_busy, .context = stream, .eventcount = &stream->has_work});
        weft_wait(&(weft_waiter){.poll = weft_poll_flag,
                                 .context = &stream->watchdog.stopping,
                                 .eventcount = &stream->watchdog.eventcount,
                                 .timeout_ms = INTERVAL_MS});
        if (weft_stream_has_tasks(stream))
            inspect(&self);
        else
            self.broken_since = 0;
    }
    return NULL;
}

weft_status weft_watchdog_start(weft_stream *stream)
{
    weft_watchdog *self = &stream->watchdog;

    if (!self->started)
        WEFT_TRY(weft_thread_start(&self->thread, "weft-watchdog", run_watchdog, stream));
    self->started = true;
    return WEFT_OK;
}

void weft_watchdog_stop(weft_stream *stream)
{
    weft_watchdog *self = &stream->watchdog;

    if (!self->started)
        return;
    atomic_store(&self->stopping, true);
    weft_eventcount_notify(&stream->has_work);
    weft_eventcount_notify(&self->eventcount);
    pthread_join(self->thread, NULL);
}

weft_status weft_watchdog_check(const weft_stream *stream)
{
    const weft_watchdog *self = &stream->watchdog;

    if (atomic_load(&self->stuck_task) != atomic_load(&stream->finished) + 1)
        return WEFT_OK;
    return weft_fail(self->cause.status, "%s; a function still holds the group's stream",
                     self->cause.message);
}

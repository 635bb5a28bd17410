/* What callers put on streams: functions, records and waits. */
#include "stream/stream.h"

#include "base/process.h"
#include "base/recorder.h"
#include "stream/await.h"
#include "stream/device_sync.h"

#include <stdlib.h>

typedef struct user_task {
    weft_task task;
    weft_function *function;
    void *context;
    weft_work *awaited;
} user_task;

static weft_status run_function(weft_task *task, weft_stream *stream)
{
    const user_task *self = (user_task *)task;

    WEFT_TRY(weft_stream_check_failure(stream));
    WEFT_TRY(weft_stream_check_open(stream));
    WEFT_TRY(task->work ? weft_work_begin(task->work) : WEFT_OK);
    weft_describe("a function on the stream failed without a message");
    const uint64_t span = weft_trace_begin("stream function");
    const weft_status status = self->function(self->context);
    weft_record_close(span, status);
    if (status != WEFT_OK)
        weft_stream_set_sticky_error(stream, status, true);
    return status;
}

/* A user's wait on a group's stream holds up the group's calls, so its timeout breaks the group. */
static weft_status time_out(const weft_stream *stream, uint64_t timeout_ms)
{
    return stream->owner.fail(
        stream->owner.group, "its calls",
        weft_fail(WEFT_ERR_TIMEOUT,
                  "the group's stream timed out after %g s, waiting for other work",
                  (double)timeout_ms / 1000));
}

static weft_status run_record(weft_task *task, weft_stream *stream)
{
    const weft_device_event *event = task->work->event;
    const uint64_t timeout_ms = weft_stream_group_timeout(stream);
    weft_status status =
        event ? weft_event_await(event, weft_stream_check_group, stream, timeout_ms) : WEFT_OK;

    if (status == WEFT_ERR_TIMEOUT) /* a group that is broken already keeps its first cause */
        status = time_out(stream, timeout_ms);
    if (status != WEFT_OK)
        weft_stream_set_sticky_error(stream, status, true);
    return weft_stream_check_failure(stream);
}

static weft_status run_wait(weft_task *task, weft_stream *stream)
{
    weft_await wait = {.work = ((user_task *)task)->awaited,
                       .timeout_ms = weft_stream_group_timeout(stream),
                       .waiter = stream};
    weft_status status = weft_await_run(&wait);

    if (status == WEFT_OK)
        status = weft_error_raise(&wait.work->error);
    else if (wait.failure == WEFT_OK)
        status = time_out(stream, wait.timeout_ms);
    if (status != WEFT_OK)
        weft_stream_set_sticky_error(stream, status, true);
    weft_work_release(wait.work);
    return status;
}

static weft_status check_entry(const weft_stream *stream, weft_work **work)
{
    if (work)
        *work = NULL;
    WEFT_TRY(weft_stream_check(stream));
    return weft_stream_check_room(stream);
}

static weft_status enqueue(weft_stream *stream, user_task entry, weft_work **work)
{
    weft_work *handle = NULL;
    user_task *task = weft_calloc(sizeof *task, "a stream's entry");
    if (!task)
        return WEFT_ERR_RESOURCE;

    *task = entry;
    task->task.inputs = &task->awaited;
    task->task.input_count = task->awaited != NULL;
    weft_status status = work ? weft_work_create(false, &handle) : WEFT_OK;
    if (handle) {
        handle->group_timeout_ms = weft_stream_group_timeout(stream);
        task->task.work = weft_work_retain(handle);
    }
    if (handle && entry.task.run == run_record && weft_stream_is_gpu(stream) &&
        (status = weft_event_acquire(stream->native, &handle->event)) == WEFT_OK)
        status = weft_event_record(stream->native, handle->event);
    if (status == WEFT_OK)
        status = weft_stream_push(stream, &task->task);
    if (status != WEFT_OK) {
        weft_work_discard(handle);
        free(task);
    } else if (work) {
        *work = handle;
    }
    return status;
}

/* Makes a GPU stream's host queue wait for all work now on the native stream. */
static weft_status sync_queue(weft_stream *stream)
{
    weft_work *reached;

    WEFT_TRY(enqueue(stream, (user_task){.task.run = run_record}, &reached));
    weft_work_release(reached);
    return WEFT_OK;
}

static weft_status queue_function(weft_stream *stream, user_task task, weft_work **work)
{
    WEFT_TRY(check_entry(stream, work));
    if (!task.function)
        return weft_fail(WEFT_ERR_INVALID, "function is NULL");
    if (!weft_stream_is_gpu(stream))
        return enqueue(stream, task, work);
    WEFT_TRY(weft_host_flag_prepare(stream));
    WEFT_TRY(sync_queue(stream));
    WEFT_TRY(enqueue(stream, task, work));
    weft_host_flag_enqueue(stream);
    return WEFT_OK;
}

weft_status weft_stream_run(weft_stream *stream, weft_function *function, void *context,
                            weft_work **work)
{
    const user_task task = {.task = {.run = run_function, .is_function = true},
                            .function = function,
                            .context = context};
    return weft_in("stream_run", queue_function(stream, task, work));
}

weft_status weft_stream_record(weft_stream *stream, weft_work **work)
{
    if (!work)
        return weft_fail(WEFT_ERR_INVALID, "stream_record: work is NULL");
    WEFT_TRY(weft_in("stream_record", check_entry(stream, work)));
    return weft_in("stream_record", enqueue(stream, (user_task){.task.run = run_record}, work));
}

static weft_status queue_wait(weft_stream *stream, weft_work *work)
{
    WEFT_TRY(weft_work_check(work));
    WEFT_TRY(check_entry(stream, NULL));

    const bool needs_flag = weft_stream_is_gpu(stream) && !work->event && !weft_work_done(work);
    if (needs_flag)
        WEFT_TRY(weft_host_flag_prepare(stream));
    else if (weft_stream_is_gpu(stream) && work->event)
        WEFT_TRY(WEFT_ON_DEVICE(stream->native, wait_event, work->event));

    const user_task task = {.task.run = run_wait, .awaited = weft_work_retain(work)};
    const weft_status status = enqueue(stream, task, NULL);
    if (status != WEFT_OK)
        weft_work_release(work);
    else if (needs_flag)
        weft_host_flag_enqueue(stream);
    return status;
}

weft_status weft_stream_wait_for(weft_stream *stream, weft_work *work)
{
    return weft_in("stream_wait_for", queue_wait(stream, work));
}

/* A wait for all tasks queued so far. */
static weft_await wait_for_all(weft_stream *stream)
{
    pthread_mutex_lock(&stream->lock);
    const weft_await wait = {.stream = stream, .tasks = stream->queued};
    pthread_mutex_unlock(&stream->lock);
    return wait;
}

weft_status weft_stream_finish(weft_stream *stream, uint64_t timeout_ms)
{
    if (!weft_stream_has_tasks(stream))
        return WEFT_OK;
    pthread_mutex_lock(&stream->lock);
    stream->late_failure.status = WEFT_OK;
    pthread_mutex_unlock(&stream->lock);

    weft_await wait = wait_for_all(stream);
    WEFT_TRY(weft_await_for_caller(&wait, timeout_ms));
    pthread_mutex_lock(&stream->lock);
    const weft_status status = weft_error_raise(&stream->late_failure);
    pthread_mutex_unlock(&stream->lock);
    return status;
}

bool weft_stream_drain(weft_stream *stream)
{
    weft_await wait = wait_for_all(stream);

    wait.uninterruptible = true;
    if (weft_await_run(&wait) == WEFT_OK)
        return true;
    weft_stream_cancel_calls(stream, weft_stream_check_open(stream));
    return false;
}

weft_status weft_stream_wait(weft_stream *stream, uint64_t timeout_ms)
{
    WEFT_TRY(weft_in("stream_wait", weft_stream_check(stream)));
    if (weft_stream_is_current(stream))
        return weft_fail(WEFT_ERR_INVALID,
                         "stream_wait: a function cannot wait for its own stream");
    if (weft_stream_is_gpu(stream)) {
        WEFT_TRY(weft_in("stream_wait", weft_stream_check_not_capturing(stream)));
        WEFT_TRY(weft_in("stream_wait", sync_queue(stream)));
    }

    weft_await wait = wait_for_all(stream);
    weft_status status = weft_await_for_caller(&wait, timeout_ms);
    if (status != WEFT_OK)
        return weft_fail(status, "stream_wait: %s; the stream goes on", weft_last_error());

    pthread_mutex_lock(&stream->lock);
    status = weft_error_raise(&stream->failure);
    stream->failure.status = WEFT_OK;
    stream->failure_is_input = false;
    pthread_mutex_unlock(&stream->lock);
    return status;
}

void weft_stream_release_idle(weft_stream *stream, uint64_t timeout_ms)
{
    weft_work *end;

    if (weft_stream_id(stream) == 0 || stream->owner.group ||
        stream->generation != weft_process_generation())
        return;
    /* The record keeps the stream out of the pool until the user's kernels have ended. */
    if (weft_stream_is_gpu(stream) && !stream->wraps &&
        weft_stream_record(stream, &end) == WEFT_OK) {
        if (timeout_ms != 0)
            weft_work_join_within(end, timeout_ms);
        weft_work_release(end);
    }
    weft_stream_retire(stream, false);
}

void weft_stream_release(weft_stream *stream)
{
    weft_stream_release_idle(stream, 0);
}

/* What callers put on streams: functions, records and waits. */
#include "stream/stream.h"

#include "base/recorder.h"
#include "base/settings.h"
#include "stream/shadow.h"

#include <stdlib.h>

typedef struct user_task {
    weft_task task;
    weft_function *function;
    void *context;
    weft_work *awaited;
} user_task;

static weft_status check_open(void *stream)
{
    if (atomic_load(&((weft_stream *)stream)->closing))
        return weft_fail(WEFT_ERR_ABORTED, "the stream's group was destroyed");
    return WEFT_OK;
}

static weft_status run_function(weft_task *task, weft_stream *stream)
{
    const user_task *self = (user_task *)task;

    WEFT_TRY(weft_stream_check_failure(stream));
    WEFT_TRY(check_open(stream));
    weft_describe("a function on the stream failed without a message");
    const uint64_t span = weft_trace_begin("stream function");
    const weft_status status = self->function(self->context);
    weft_record_close(span, status);
    if (status != WEFT_OK)
        weft_stream_stick(stream, status, true);
    return status;
}

typedef struct stream_wait {
    weft_stream *stream;
    weft_work *work;
    uint64_t since;
} stream_wait;

static weft_poll poll_work(void *context)
{
    return weft_work_poll(((stream_wait *)context)->work);
}

static weft_status watch_stream(void *context)
{
    const stream_wait *wait = context;
    const weft_stream_owner owner = wait->stream->owner;

    WEFT_TRY(check_open(wait->stream));
    return owner.group ? owner.watch(owner.group, wait->since) : WEFT_OK;
}

static weft_status run_record(weft_task *task, weft_stream *stream)
{
    const weft_cuda_event *event = task->work->event;
    const weft_status status =
        event ? weft_shadow_await(event, watch_stream, &(stream_wait){stream, NULL, weft_now()}, 0)
              : WEFT_OK;

    if (status != WEFT_OK)
        weft_stream_stick(stream, status, true);
    return weft_stream_check_failure(stream);
}

static weft_status run_wait(weft_task *task, weft_stream *stream)
{
    weft_work *work = ((user_task *)task)->awaited;

    atomic_store(&work->awaited, true);
    weft_status status =
        weft_wait(&(weft_waiter){.poll = poll_work,
                                 .watch = watch_stream,
                                 .context = &(stream_wait){stream, work, weft_now()},
                                 .bell = &work->bell});

    if (status == WEFT_OK)
        status = weft_error_raise(&work->error);
    if (status != WEFT_OK)
        weft_stream_stick(stream, status, true);
    weft_work_release(work);
    return status;
}

static weft_status check_entry(const weft_stream *stream, weft_work **work)
{
    if (work)
        *work = NULL;
    WEFT_TRY(weft_stream_check(stream));
    return weft_stream_check_room(stream);
}

static weft_status mark_on_gpu(const weft_stream *stream, weft_work *work)
{
    WEFT_TRY(weft_cuda.take_event(stream->cuda.device, &work->event));
    return weft_cuda.record(stream->cuda, work->event);
}

static weft_status enqueue(weft_stream *stream, user_task entry, weft_work **work)
{
    weft_work *handle = NULL;
    user_task *task = weft_calloc(sizeof *task, "a stream's entry");
    if (!task)
        return WEFT_ERR_RESOURCE;

    *task = entry;
    weft_status status = work ? weft_work_create(stream, false, &handle) : WEFT_OK;
    task->task.work = handle ? weft_work_retain(handle) : NULL;
    if (handle && entry.task.run == run_record && weft_stream_is_gpu(stream))
        status = mark_on_gpu(stream, handle);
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

/* Makes the queue of a stream on a GPU wait for all that its CUDA stream now holds. */
static weft_status catch_up(weft_stream *stream)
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
    WEFT_TRY(weft_shadow_prepare_hold(stream));
    WEFT_TRY(catch_up(stream));
    WEFT_TRY(enqueue(stream, task, work));
    weft_shadow_hold(stream);
    return WEFT_OK;
}

weft_status weft_stream_run(weft_stream *stream, weft_function *function, void *context,
                            weft_work **work)
{
    const user_task task = {.task.run = run_function, .function = function, .context = context};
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

    const bool holds = weft_stream_is_gpu(stream) && !work->event && !weft_work_done(work);
    if (holds)
        WEFT_TRY(weft_shadow_prepare_hold(stream));
    else if (weft_stream_is_gpu(stream) && work->event)
        WEFT_TRY(weft_cuda.wait_for(stream->cuda, work->event));

    const user_task task = {.task.run = run_wait, .awaited = weft_work_retain(work)};
    const weft_status status = enqueue(stream, task, NULL);
    if (status != WEFT_OK)
        weft_work_release(work);
    else if (holds)
        weft_shadow_hold(stream);
    return status;
}

weft_status weft_stream_wait_for(weft_stream *stream, weft_work *work)
{
    return weft_in("stream_wait_for", queue_wait(stream, work));
}

typedef struct task_wait {
    weft_stream *stream;
    uint64_t tasks;
} task_wait;

static weft_poll poll_finished(void *context)
{
    const task_wait *wait = context;
    return atomic_load(&wait->stream->finished) >= wait->tasks ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

weft_status weft_stream_wait(weft_stream *stream, uint64_t timeout_ms)
{
    WEFT_TRY(weft_in("stream_wait", weft_stream_check(stream)));
    if (weft_stream_is_current(stream))
        return weft_fail(WEFT_ERR_INVALID,
                         "stream_wait: a function cannot wait for its own stream");
    WEFT_TRY(weft_setting_timeout(timeout_ms, &timeout_ms));
    if (weft_stream_is_gpu(stream)) {
        WEFT_TRY(weft_in("stream_wait", weft_shadow_check_live(stream)));
        WEFT_TRY(weft_in("stream_wait", catch_up(stream)));
    }

    pthread_mutex_lock(&stream->lock);
    task_wait wait = {stream, stream->queued};
    pthread_mutex_unlock(&stream->lock);
    weft_status status = weft_wait(&(weft_waiter){.poll = poll_finished,
                                                  .context = &wait,
                                                  .bell = &stream->has_finished,
                                                  .timeout_ms = timeout_ms});
    if (status != WEFT_OK)
        return weft_fail(status, "stream_wait: %s; the stream goes on", weft_last_error());

    pthread_mutex_lock(&stream->lock);
    status = weft_error_raise(&stream->failure);
    stream->failure.status = WEFT_OK;
    stream->failure_is_input = false;
    pthread_mutex_unlock(&stream->lock);
    return status;
}

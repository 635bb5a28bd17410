#include "stream/device_sync.h"

#include <stdlib.h>

typedef struct event_wait {
    const weft_device_event *event;
    weft_status (*watch)(void *context);
    void *context;
    weft_status status;
} event_wait;

static weft_poll poll_event(void *context)
{
    event_wait *wait = context;
    bool reached;

    wait->status = weft_event_query(wait->event, &reached);
    /* The polls are a millisecond apart, so `watch` can run at every poll. */
    if (wait->status == WEFT_OK && !reached && wait->watch)
        wait->status = wait->watch(wait->context);
    return wait->status != WEFT_OK || reached ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

/* This does not spin, because each query takes a driver lock that launches need too. */
weft_status weft_event_await(const weft_device_event *event, weft_status (*watch)(void *context),
                             void *context, uint64_t timeout_ms)
{
    event_wait wait = {event, watch, context, WEFT_OK};

    WEFT_TRY(
        weft_wait(&(weft_waiter){.poll = poll_event, .context = &wait, .timeout_ms = timeout_ms}));
    return wait.status;
}

weft_status weft_stream_check_not_capturing(const weft_stream *stream)
{
    bool capturing;

    WEFT_TRY(WEFT_ON_DEVICE(stream->native, is_capturing, &capturing));
    if (capturing)
        return weft_fail(
            WEFT_ERR_INVALID,
            "the stream is being captured into a graph, which cannot involve the host");
    return WEFT_OK;
}

weft_status weft_host_flag_prepare(weft_stream *stream)
{
    WEFT_TRY(weft_stream_check_not_capturing(stream));
    pthread_mutex_lock(&stream->lock);
    const weft_status status =
        stream->flag ? WEFT_OK : WEFT_ON_DEVICE(stream->native, create_flag, &stream->flag);
    pthread_mutex_unlock(&stream->lock);
    return status;
}

bool weft_host_flag_is_pending(weft_stream *stream)
{
    const uint32_t target = atomic_load(&stream->flag_target);
    return atomic_load(&stream->flag_value) != target;
}

typedef struct signal_task {
    weft_task task;
    uint32_t value;
} signal_task;

/* Threads may queue their values out of order, but each took its value after queueing its work. */
static weft_status run_signal(weft_task *task, weft_stream *stream)
{
    const uint32_t value = ((signal_task *)task)->value;

    if ((int32_t)(value - atomic_load(&stream->flag_value)) > 0) {
        atomic_store(&stream->flag_value, value);
        stream->native.ops->signal_flag(stream->flag, value);
    }
    return WEFT_OK;
}

/* The signal is queued first, so that no task ahead of it can depend on the device's wait. */
static weft_status wait_flag(weft_stream *stream)
{
    const uint32_t value = atomic_fetch_add(&stream->flag_target, 1) + 1;
    signal_task *task = weft_calloc(sizeof *task, "a stream's entry");

    if (!task)
        return WEFT_ERR_RESOURCE;
    *task = (signal_task){{.run = run_signal}, value};
    const weft_status status = weft_stream_push(stream, &task->task);
    if (status == WEFT_OK)
        return WEFT_ON_DEVICE(stream->native, wait_flag, stream->flag, value);
    free(task);
    return status;
}

void weft_host_flag_enqueue(weft_stream *stream)
{
    const weft_status status = wait_flag(stream);

    if (status != WEFT_OK)
        weft_stream_set_sticky_error(stream, status, true);
}

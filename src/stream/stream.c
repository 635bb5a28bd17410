/* A stream's state: which thread holds it, and its sticky error. */
#include "stream/stream.h"

#include "base/inlining.h"
#include "base/process.h"

_Thread_local weft_stream *weft_current_stream;

bool weft_stream_is_current(const weft_stream *stream)
{
    return stream && stream == weft_current_stream;
}

weft_status weft_stream_check(const weft_stream *stream)
{
    if (!stream)
        return weft_fail(WEFT_ERR_INVALID, "stream is NULL");
    WEFT_TRY(weft_process_check(stream->generation, "stream"));
    if (atomic_load(&stream->id) == 0 && !weft_stream_is_current(stream))
        return weft_fail(WEFT_ERR_INVALID, "the stream has been released");
    return WEFT_OK;
}

int64_t weft_stream_id(const weft_stream *stream)
{
    return stream ? atomic_load(&stream->id) : 0;
}

weft_priority weft_stream_priority(const weft_stream *stream)
{
    return stream ? stream->priority : WEFT_PRIORITY_NORMAL;
}

int weft_stream_device(const weft_stream *stream)
{
    return stream ? stream->native.device : WEFT_HOST;
}

void weft_stream_begin_closing(weft_stream *stream)
{
    atomic_store(&stream->closing, true);
}

weft_status weft_stream_check_open(const weft_stream *stream)
{
    if (atomic_load(&stream->closing))
        return weft_fail(WEFT_ERR_ABORTED, "the stream's group was destroyed");
    return WEFT_OK;
}

weft_status weft_stream_check_group(void *stream)
{
    const weft_stream_owner *owner = &((weft_stream *)stream)->owner;

    WEFT_TRY(weft_stream_check_open(stream));
    return owner->group ? owner->check(owner->group) : WEFT_OK;
}

bool weft_stream_has_tasks(const weft_stream *stream)
{
    return atomic_load(&stream->load) >= WEFT_LOAD_ONE_TASK;
}

void weft_stream_cancel_calls(weft_stream *stream, weft_status status)
{
    weft_error error = weft_error_capture(status);
    pthread_mutex_lock(&stream->lock);
    for (weft_task *task = stream->first; task; task = task->next)
        if (weft_task_is_pending_call(task))
            weft_work_cancel(task->work, &error);
    pthread_mutex_unlock(&stream->lock);
}

bool weft_stream_claim(weft_stream *stream)
{
    uint64_t idle = 0;

    if (!atomic_compare_exchange_strong(&stream->load, &idle, WEFT_LOAD_CLAIMED))
        return false;
    atomic_store_explicit(&stream->claimer, &weft_current_stream, memory_order_relaxed);
    return true;
}

weft_task *weft_stream_claim_first(weft_stream *stream)
{
    pthread_mutex_lock(&stream->lock);
    weft_task *task = stream->first;
    const bool claims = task && task->is_claimable && !task->has_run &&
                        task->number == atomic_load(&stream->finished) + 1 &&
                        !(atomic_fetch_or(&stream->load, WEFT_LOAD_CLAIMED) & WEFT_LOAD_CLAIMED);
    if (claims)
        atomic_store_explicit(&stream->claimer, &weft_current_stream, memory_order_relaxed);
    pthread_mutex_unlock(&stream->lock);
    return claims ? task : NULL;
}

bool weft_stream_is_claimed_here(const weft_stream *stream)
{
    return atomic_load_explicit(&stream->claimer, memory_order_relaxed) == &weft_current_stream;
}

void weft_stream_unclaim(weft_stream *stream)
{
    atomic_store_explicit(&stream->claimer, NULL, memory_order_relaxed);
    if (atomic_fetch_sub(&stream->load, WEFT_LOAD_CLAIMED) != WEFT_LOAD_CLAIMED)
        weft_eventcount_notify(&stream->has_work);
}

void weft_stream_set_sticky_error(weft_stream *stream, weft_status status, bool is_input)
{
    pthread_mutex_lock(&stream->lock);
    if (stream->failure.status == WEFT_OK)
        weft_error_keep(&stream->failure, status);
    if (stream->late_failure.status == WEFT_OK)
        weft_error_keep(&stream->late_failure, status);
    if (is_input)
        stream->failure_is_input = true;
    pthread_mutex_unlock(&stream->lock);
}

weft_status weft_stream_check_input(weft_stream *stream)
{
    return stream->failure_is_input ? weft_stream_check_failure(stream) : WEFT_OK;
}

WEFT_SLOW_PATH weft_status weft_stream_check_failure(weft_stream *stream)
{
    pthread_mutex_lock(&stream->lock);
    const weft_status status = weft_error_raise(&stream->failure);
    pthread_mutex_unlock(&stream->lock);
    return status;
}

#include "group/order.h"

#include "base/inlining.h"

WEFT_SLOW_PATH static weft_status add_stream(weft_uses *uses, weft_stream *stream)
{
    for (size_t i = 0; i < uses->count; i++)
        if (uses->streams[i] == stream)
            return WEFT_OK;
    WEFT_TRY(weft_stream_check(stream));
    WEFT_TRY(weft_stream_check_room(stream));
    if (uses->count > 0 && stream->cuda.device != uses->streams[0]->cuda.device)
        return weft_fail(WEFT_ERR_INVALID,
                         "the buffers' streams are on devices %d and %d, but must be on one",
                         uses->streams[0]->cuda.device, stream->cuda.device);
    if (uses->count == WEFT_MAX_CALL_STREAMS)
        return weft_fail(WEFT_ERR_RESOURCE,
                         "the buffers have more than %d streams, which is the limit",
                         WEFT_MAX_CALL_STREAMS);
    uses->streams[uses->count++] = stream;
    return WEFT_OK;
}

weft_status weft_uses_add(weft_uses *uses, weft_buffer buffer)
{
    if (!buffer.stream) {
        uses->caller |= buffer.count > 0;
        return WEFT_OK;
    }
    WEFT_TRY(add_stream(uses, buffer.stream));
    /* A kernel that strayed would ruin the whole process's use of the GPU. */
    return weft_stream_is_gpu(buffer.stream) && buffer.count > 0
               ? weft_cuda.check_memory(buffer.stream->cuda, buffer.data)
               : WEFT_OK;
}

weft_status weft_order_check(const weft_uses *uses, const weft_stream *stream,
                             weft_work *const *work)
{
    if (!work && uses->caller && uses->count > 0 && weft_stream_is_current(stream))
        return weft_fail(WEFT_ERR_INVALID,
                         "a function on the group's stream cannot wait for a call "
                         "that has a buffer on a stream");
    return weft_stream_check_room(stream);
}

static void release_inputs(weft_job *job)
{
    while (job->input_count > 0)
        weft_work_release(job->inputs[--job->input_count]);
}

weft_status weft_job_push(weft_job *job, weft_stream *stream, const weft_uses *uses)
{
    weft_status status = WEFT_OK;

    for (size_t i = 0; i < uses->count && status == WEFT_OK; i++)
        status = weft_stream_record(uses->streams[i], &job->inputs[job->input_count++]);
    for (size_t i = 0; i < uses->count && status == WEFT_OK && weft_stream_is_gpu(stream); i++)
        status = weft_cuda.wait_for(stream->cuda, job->inputs[i]->event);
    if (status == WEFT_OK)
        status = weft_stream_push(stream, &job->task);
    if (status != WEFT_OK)
        release_inputs(job);
    return status;
}

typedef struct input_wait {
    weft_group *group;
    weft_stream *stream;
    weft_work *input;
} input_wait;

static weft_poll poll_input(void *context)
{
    const input_wait *wait = context;
    /* Not left to the watch: each of many queued jobs would take its interval to notice. */
    const bool stopping = atomic_load(&wait->stream->closing) ||
                          wait->group->backend->check(wait->group->state) != WEFT_OK;
    return stopping ? WEFT_POLL_DONE : weft_work_poll(wait->input);
}

/* Breaking and closing do not ring the input's bell, so the wait must wake up by itself. */
static weft_status keep_polling(void *context)
{
    (void)context;
    return WEFT_OK;
}

static weft_status await_input(const weft_job *job, weft_stream *stream, weft_work *input)
{
    const weft_status status =
        weft_wait(&(weft_waiter){.poll = poll_input,
                                 .watch = keep_polling,
                                 .context = &(input_wait){job->group, stream, input},
                                 .bell = &input->bell,
                                 .timeout_ms = job->timeout_ms});

    if (status != WEFT_OK)
        return weft_group_break(job->group, job->operation,
                                weft_in("its buffer's stream is late", status));
    if (!weft_work_done(input))
        return weft_fail(WEFT_ERR_ABORTED, "the group was destroyed");
    return weft_error_raise(&input->error);
}

weft_status weft_order_blame(weft_group *group, const char *operation, weft_status status)
{
    if (status == WEFT_OK)
        return WEFT_OK;
    WEFT_TRY(group->backend->check(group->state));
    return weft_fail(status, "%s: earlier work on its stream failed: %s", operation,
                     weft_last_error());
}

weft_status weft_job_await_inputs(weft_job *job, weft_stream *stream)
{
    weft_status status = weft_stream_check_input(stream);

    for (size_t i = 0; i < job->input_count && status == WEFT_OK; i++)
        status = await_input(job, stream, job->inputs[i]);
    release_inputs(job);
    return weft_order_blame(job->group, job->operation, status);
}

/* Breaking the group is the only way to get the buffers back early. Work that has begun then ends,
 * and work that has not never touches them. */
static weft_status abandon(weft_group *group, weft_work *work, weft_status cause,
                           weft_status status)
{
    weft_error error;

    weft_error_keep(&error, status);
    group->backend->abort(group->state, cause);
    if (atomic_load(&work->begun))
        weft_work_join(work);
    weft_work_release(work);
    return weft_error_raise(&error);
}

static weft_poll poll_awaited(void *context)
{
    return weft_work_poll(((input_wait *)context)->input);
}

/* A function of the caller's may be holding up the stream, with the work still behind it. */
static weft_status watch_awaited(void *context)
{
    const weft_group *group = ((input_wait *)context)->group;
    return atomic_load(&((input_wait *)context)->input->begun)
               ? WEFT_OK
               : group->backend->check(group->state);
}

weft_status weft_group_await(weft_group *group, const char *operation, weft_work *work)
{
    atomic_store(&work->awaited, true);
    weft_status status =
        weft_wait(&(weft_waiter){.poll = poll_awaited,
                                 .watch = watch_awaited,
                                 .context = &(input_wait){.group = group, .input = work},
                                 .bell = &work->bell});

    if (status == WEFT_ERR_INTERRUPTED)
        weft_describe("%s was interrupted in %s", weft_group_name(group, group->rank).chars,
                      operation);
    if (status != WEFT_OK)
        return abandon(group, work, WEFT_ERR_ABORTED, status);
    status = weft_error_raise(&work->error);
    weft_work_release(work);
    return status;
}

weft_status weft_order_after(weft_group *group, const char *operation, const weft_uses *uses,
                             weft_work *handle, weft_work **work)
{
    if (work) {
        *work = handle;
        return WEFT_OK;
    }
    for (size_t i = 0; i < uses->count; i++) {
        const weft_status status = weft_stream_wait_for(uses->streams[i], handle);
        if (status != WEFT_OK)
            return abandon(group, handle, status, weft_group_break(group, operation, status));
    }
    if (weft_uses_block(uses))
        return weft_group_await(group, operation, handle);
    weft_work_release(handle);
    return WEFT_OK;
}

#include "group/order.h"

#include "base/inlining.h"
#include "stream/await.h"

WEFT_SLOW_PATH static weft_status add_stream(weft_uses *uses, weft_stream *stream)
{
    for (size_t i = 0; i < uses->count; i++)
        if (uses->streams[i] == stream)
            return WEFT_OK;
    WEFT_TRY(weft_stream_check(stream));
    WEFT_TRY(weft_stream_check_room(stream));
    if (uses->count > 0 && stream->native.device != uses->streams[0]->native.device)
        return weft_fail(WEFT_ERR_INVALID,
                         "the buffers' streams are on devices %d and %d, but must be on one",
                         uses->streams[0]->native.device, stream->native.device);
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
               ? weft_cuda.check_pointer(buffer.stream->native, buffer.data)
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
    while (job->task.input_count > 0)
        weft_work_release(job->inputs[--job->task.input_count]);
}

weft_status weft_job_push(weft_job *job, weft_stream *stream, const weft_uses *uses)
{
    weft_status status = WEFT_OK;

    job->task.inputs = job->inputs;
    for (size_t i = 0; i < uses->count && status == WEFT_OK; i++)
        status = weft_stream_record(uses->streams[i], &job->inputs[job->task.input_count++]);
    for (size_t i = 0; i < uses->count && status == WEFT_OK && weft_stream_is_gpu(stream); i++)
        status = weft_cuda.wait_event(stream->native, job->inputs[i]->event);
    if (status == WEFT_OK)
        status = weft_stream_push(stream, &job->task);
    if (status != WEFT_OK)
        release_inputs(job);
    return status;
}

static weft_status await_input(const weft_job *job, weft_stream *stream, weft_work *input)
{
    weft_await wait = {.work = input,
                       .timeout_ms = job->task.timeout_ms,
                       .dependent = job->task.work,
                       .check = weft_stream_check_group,
                       .context = stream};
    const weft_status status = weft_await_run(&wait);

    if (status == WEFT_OK)
        return weft_work_done(input) ? weft_error_raise(&input->error) : WEFT_OK;
    if (wait.failure != WEFT_OK)
        return status;
    if (status == WEFT_ERR_INTERRUPTED)
        return weft_group_interrupt(job->group, job->task.operation);
    return weft_group_break(job->group, job->task.operation,
                            weft_in("its buffer's stream is late", status));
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

    for (size_t i = 0; i < job->task.input_count && status == WEFT_OK; i++)
        status = await_input(job, stream, job->inputs[i]);
    release_inputs(job);
    WEFT_TRY(weft_work_begin(job->task.work));
    return weft_order_blame(job->group, job->task.operation, status);
}

weft_status weft_group_interrupt(weft_group *group, const char *operation)
{
    weft_error error;

    weft_error_keep(&error, weft_fail(WEFT_ERR_INTERRUPTED, "%s was interrupted in %s",
                                      weft_group_name(group, group->rank).chars, operation));
    group->backend->abort(group->state, WEFT_ERR_ABORTED);
    return weft_error_raise(&error);
}

/* Gets the buffers back from the work of a group that has been broken for that purpose, and passes
 * on `status`. A GPU has its work before the group's stream begins it. */
static weft_status abandon(weft_work *work, weft_status status)
{
    weft_error error;

    weft_error_keep(&error, status);
    if (work->event || !weft_work_cancel(work, &error))
        weft_work_join(work);
    weft_work_release(work);
    return weft_error_raise(&error);
}

weft_status weft_group_await(weft_group *group, const char *operation, weft_work *work)
{
    weft_status status = weft_await_run(&(weft_await){.work = work});

    if (status == WEFT_ERR_INTERRUPTED)
        return abandon(work, weft_group_interrupt(group, operation));
    /* A deadlock. The cancelled call becomes a refusal, which leaves the group usable. */
    if (status != WEFT_OK) {
        weft_error error;
        weft_error_keep(&error, weft_in(operation, status));
        if (!weft_work_cancel(work, &error))
            return abandon(work, weft_group_break(group, operation, status));
    }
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
            return abandon(handle, weft_group_break(group, operation, status));
    }
    if (weft_uses_block(uses))
        return weft_group_await(group, operation, handle);
    weft_work_release(handle);
    return WEFT_OK;
}

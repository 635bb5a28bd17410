#include "group/order.h"

#include "base/inlining.h"
#include "stream/await.h"

WEFT_SLOW_PATH static weft_status add_stream(weft_stream_deps *deps, weft_stream *stream)
{
    for (size_t i = 0; i < deps->count; i++)
        if (deps->streams[i] == stream)
            return WEFT_OK;
    WEFT_TRY(weft_stream_check(stream));
    WEFT_TRY(weft_stream_check_room(stream));
    if (deps->count > 0 && stream->native.device != deps->streams[0]->native.device)
        return weft_fail(WEFT_ERR_INVALID,
                         "the buffers' streams are on devices %d and %d, but must be on one",
                         deps->streams[0]->native.device, stream->native.device);
    if (deps->count == WEFT_MAX_CALL_STREAMS)
        return weft_fail(WEFT_ERR_RESOURCE,
                         "the buffers have more than %d streams, which is the limit",
                         WEFT_MAX_CALL_STREAMS);
    deps->streams[deps->count++] = stream;
    return WEFT_OK;
}

weft_status weft_stream_deps_add(weft_stream_deps *deps, weft_buffer buffer)
{
    if (!buffer.stream) {
        deps->caller |= buffer.count > 0;
        return WEFT_OK;
    }
    WEFT_TRY(add_stream(deps, buffer.stream));
    /* A kernel with a bad pointer would make the GPU unusable for the whole process. */
    return weft_stream_is_gpu(buffer.stream) && buffer.count > 0
               ? weft_device_check_pointer(buffer.stream->native, buffer.data)
               : WEFT_OK;
}

weft_status weft_order_check(const weft_stream_deps *deps, const weft_stream *stream,
                             weft_work *const *work)
{
    if (!work && deps->caller && deps->count > 0 && weft_stream_is_current(stream))
        return weft_fail(WEFT_ERR_INVALID,
                         "a function on the group's stream cannot wait for a call "
                         "that has a buffer on a stream");
    return weft_stream_check_room(stream);
}

static void release_inputs(weft_queued_op *self)
{
    while (self->task.input_count > 0)
        weft_work_release(self->inputs[--self->task.input_count]);
}

weft_status weft_queued_op_push(weft_queued_op *self, weft_stream *stream,
                                const weft_stream_deps *deps)
{
    weft_status status = WEFT_OK;

    self->task.inputs = self->inputs;
    for (size_t i = 0; i < deps->count && status == WEFT_OK; i++)
        status = weft_stream_record(deps->streams[i], &self->inputs[self->task.input_count++]);
    for (size_t i = 0; i < deps->count && status == WEFT_OK && weft_stream_is_gpu(stream); i++)
        status = WEFT_ON_DEVICE(stream->native, wait_event, self->inputs[i]->event);
    if (status == WEFT_OK)
        status = weft_stream_push(stream, &self->task);
    if (status != WEFT_OK)
        release_inputs(self);
    return status;
}

static weft_status await_input(const weft_queued_op *self, weft_stream *stream, weft_work *input)
{
    weft_await wait = {.work = input,
                       .timeout_ms = self->task.timeout_ms,
                       .dependent = self->task.work,
                       .waiter = stream};
    const weft_status status = weft_await_run(&wait);

    if (status == WEFT_OK)
        return weft_work_done(input) ? weft_error_raise(&input->error) : WEFT_OK;
    if (wait.failure != WEFT_OK)
        return status;
    return weft_group_fail_call(self->group, self->task.operation,
                                weft_in("its buffer's stream is late", status));
}

weft_status weft_order_report_input(weft_group *group, const char *operation, weft_status status)
{
    if (status == WEFT_OK)
        return WEFT_OK;
    WEFT_TRY(group->backend->check(group->state));
    return weft_fail(status, "%s: earlier work on its stream failed: %s", operation,
                     weft_last_error());
}

weft_status weft_queued_op_await_inputs(weft_queued_op *self, weft_stream *stream)
{
    weft_status status = weft_stream_check_input(stream);

    for (size_t i = 0; i < self->task.input_count && status == WEFT_OK; i++)
        status = await_input(self, stream, self->inputs[i]);
    release_inputs(self);
    WEFT_TRY(weft_work_begin(self->task.work));
    return weft_order_report_input(self->group, self->task.operation, status);
}

weft_status weft_group_fail_call(weft_group *group, const char *operation, weft_status status)
{
    if (status != WEFT_ERR_INTERRUPTED)
        return weft_group_break(group, operation, status);
    const weft_error error = weft_error_capture(weft_fail(
        status, "%s was interrupted in %s", weft_group_name(group, group->rank).chars, operation));
    group->backend->abort(group->state, WEFT_ERR_ABORTED);
    return weft_error_raise(&error);
}

/* Takes the buffers back from the work of a broken group, and returns `status`. Work on a GPU
 * cannot be cancelled, because the GPU has it before the group's stream begins it. */
static weft_status abandon(weft_work *work, weft_status status)
{
    weft_error error = weft_error_capture(status);
    if (work->event || !weft_work_cancel(work, &error))
        weft_work_join(work);
    weft_work_release(work);
    return weft_error_raise(&error);
}

weft_status weft_group_await(weft_group *group, const char *operation, weft_work *work)
{
    weft_status status = weft_await_run(&(weft_await){.work = work});

    if (status == WEFT_ERR_INTERRUPTED)
        return abandon(work, weft_group_fail_call(group, operation, status));
    /* A deadlock. The cancelled call becomes a refusal, which leaves the group usable. */
    if (status != WEFT_OK) {
        const weft_error error = weft_error_capture(weft_in(operation, status));
        if (!weft_work_cancel(work, &error))
            return abandon(work, weft_group_break(group, operation, status));
    }
    status = weft_error_raise(&work->error);
    weft_work_release(work);
    return status;
}

weft_status weft_order_after(weft_group *group, const char *operation, const weft_stream_deps *deps,
                             weft_work *handle, weft_work **work)
{
    if (work) {
        *work = handle;
        return WEFT_OK;
    }
    for (size_t i = 0; i < deps->count; i++) {
        const weft_status status = weft_stream_wait_for(deps->streams[i], handle);
        if (status != WEFT_OK)
            return abandon(handle, weft_group_break(group, operation, status));
    }
    if (weft_stream_deps_block(deps))
        return weft_group_await(group, operation, handle);
    weft_work_release(handle);
    return WEFT_OK;
}

#include "group/execute.h"

#include "base/inlining.h"
#include "base/recorder.h"

typedef struct execution {
    weft_group *group;
    weft_stream *stream;
    weft_call *call;
    weft_serial_entry *entry;
    uint64_t record;
    bool is_chosen; /* the ranks have agreed that this call runs now */
} execution;

weft_status weft_close_record(uint64_t record, weft_status status)
{
    weft_record_close(record, status);
    if (status != WEFT_OK)
        weft_trace_failure();
    return status;
}

weft_call weft_refusal_of(const weft_call *call, const weft_error *error)
{
    return (weft_call){.kind = WEFT_CALL_REFUSED,
                       .refusal = error->message,
                       .sequence = call->sequence,
                       .timeout_ms = call->timeout_ms};
}

static weft_status run_chosen(weft_task *task, weft_stream *stream);

/* Runs a call from further back in the queue, under the current sequence number. */
static weft_status run_ahead(const execution *self, weft_task *task)
{
    weft_queued_call *queued = (weft_queued_call *)task;

    if (queued->call.on_gpu)
        return weft_group_break(
            self->group, task->operation,
            weft_fail(WEFT_ERR_MISMATCH,
                      "a callback made it, and the ranks' devices have got their collectives in "
                      "different orders; wait for the callback before the next collective"));
    queued->call.sequence = self->call->sequence;
    weft_record_renumber(queued->record, queued->call.sequence);
    /* Any other failure belongs to the queued call, not to the current call. */
    return weft_stream_run_ahead(self->stream, task, run_chosen) == WEFT_ERR_INTERRUPTED
               ? WEFT_ERR_INTERRUPTED
               : WEFT_OK;
}

/* Runs any calls that the ranks agree to put first, and then the current call. */
static weft_status run_in_order(const execution *self, bool is_tried)
{
    if (self->is_chosen)
        return weft_group_run(self->group, self->call);
    for (;; is_tried = false) {
        const weft_status status =
            is_tried ? WEFT_UNPAIRED : weft_pairing_try(self->group, self->call, self->entry);
        weft_serial_entry *chosen;

        if (status != WEFT_UNPAIRED)
            return status;
        WEFT_TRY(weft_pairing_agree(self->group, self->call, self->entry, &chosen));
        if (chosen == self->entry)
            return weft_group_run(self->group, self->call);
        WEFT_TRY(run_ahead(self, chosen->task));
        weft_assign_sequence(self->stream, self->call, self->record);
    }
}

static weft_status refuse_in_order(execution self, weft_status status)
{
    weft_error error = weft_error_capture(status);
    weft_call refusal = weft_refusal_of(self.call, &error);
    self.call = &refusal;
    run_in_order(&self, false);
    return weft_error_raise(&error);
}

/* `status` is as for weft_execute_here. */
static weft_status execute(const execution *self, weft_status status)
{
    weft_serial_entry *entry = self->entry;

    status = status == WEFT_OK || status == WEFT_UNPAIRED
                 ? run_in_order(self, status == WEFT_UNPAIRED)
                 : refuse_in_order(*self, status);
    if (status == WEFT_OK && entry->is_listed && !self->call->refusal)
        weft_serial_overtake(entry, self->group, entry->signature);
    weft_serial_remove(entry);
    return status;
}

WEFT_SLOW_PATH weft_status weft_execute_here(weft_group *group, weft_stream *stream,
                                             weft_call *call, uint64_t record, weft_status status)
{
    const uint64_t signature = weft_pairing_signature(call);
    weft_serial_entry entry;

    /* An ordinary call outside any callback needs a serial entry only if the ranks disagree. */
    if (status == WEFT_OK && !call->compound_op && !call->refusal && !weft_serial_in_callback()) {
        status = weft_group_run(group, call);
        if (status == WEFT_OK)
            weft_serial_overtake(NULL, group, signature);
        if (status != WEFT_UNPAIRED)
            return status;
    }
    weft_serial_add_call(&entry, group, signature, NULL);
    return execute(&(execution){group, stream, call, &entry, record, false}, status);
}

bool weft_execute_try_refuse(weft_group *group, weft_stream *stream, const weft_call *refusal)
{
    weft_call numbered = *refusal;
    weft_serial_entry entry = {0};

    if (weft_serial_has_entries())
        weft_serial_add_call(&entry, group, 0, NULL);
    const bool may_refuse = weft_pairing_is_certain(group, &entry);
    weft_serial_remove(&entry);

    numbered.sequence = stream->last_sequence + 1;
    if (!may_refuse || !group->backend->try_refuse(group->state, &numbered))
        return false;
    stream->last_sequence++;
    return true;
}

/* ---- Queued calls */

static weft_status run_queued(weft_queued_call *self, weft_stream *stream, bool is_chosen)
{
    const execution own = {self->base.group, stream,       &self->call,
                           &self->entry,     self->record, is_chosen};
    weft_work *work = self->base.task.work;

    /* Only the header travels. For a GPU call, the weft_device_op closes the record. */
    if (self->call.refusal || self->call.on_gpu)
        return execute(&own, work ? weft_work_begin(work) : WEFT_OK);
    weft_status status = weft_queued_op_await_inputs(&self->base, stream);
    const char *operation = self->base.task.operation;

    weft_record_start(self->record);
    if (status == WEFT_OK)
        status = weft_in(operation, weft_staging_copy_in(&self->staging));
    status = execute(&own, status);
    if (status == WEFT_OK)
        status = weft_staging_copy_out(&self->staging, self->base.group, operation);
    /* A call that succeeded was not cancelled, so `original` is still valid. */
    if (status == WEFT_OK) {
        atomic_store(&work->sequence, self->call.sequence);
        if (self->original)
            self->original->sequence = self->call.sequence;
    } else if (!self->original) {
        weft_stream_set_sticky_error(stream, status, false);
    }
    return weft_close_record(self->record, status);
}

static weft_status run_chosen(weft_task *task, weft_stream *stream)
{
    return run_queued((weft_queued_call *)task, stream, true);
}

static weft_status run_next(weft_task *task, weft_stream *stream)
{
    weft_queued_call *self = (weft_queued_call *)task;

    weft_assign_sequence(stream, &self->call, self->record);
    return run_queued(self, stream, false);
}

weft_status weft_execute_later(weft_queued_call *self, weft_stream *stream,
                               const weft_stream_deps *deps)
{
    const bool needs_entry = weft_serial_has_entries();

    self->base.task.run = run_next;
    if (needs_entry)
        weft_serial_add_call(&self->entry, self->base.group, weft_pairing_signature(&self->call),
                             &self->base.task);
    const weft_status status = weft_queued_op_push(&self->base, stream, deps);
    if (status != WEFT_OK)
        weft_serial_remove(&self->entry);
    else if (needs_entry)
        weft_serial_notify();
    return status;
}

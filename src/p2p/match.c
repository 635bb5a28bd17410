#include "p2p/match.h"

#include <inttypes.h>
#include <string.h>

static void keep_first_error(weft_batch *batch, weft_status status)
{
    if (batch->error.status == WEFT_OK)
        weft_error_keep(&batch->error, status);
}

WEFT_SLOW_PATH weft_unexpected *weft_match_create_unexpected(weft_matcher *self,
                                                             const weft_envelope *envelope)
{
    weft_unexpected *message =
        weft_calloc(sizeof *message + envelope->bytes, "a message that came before its receive");

    if (message)
        message->envelope = *envelope;
    else
        weft_monitor_fail(self->monitor, WEFT_ERR_RESOURCE);
    return message;
}

WEFT_SLOW_PATH static weft_status describe_unfit(const weft_matcher *self,
                                                 const weft_transfer *receive,
                                                 const weft_envelope *envelope, const char *payload)
{
    const weft_p2p_op *op = &receive->op;
    const weft_text sender = weft_rank_name(self->monitor->names.job_ranks, op->peer);

    if (envelope->kind == WEFT_MESSAGE_REFUSAL)
        return weft_fail(WEFT_ERR_REFUSED, "%s refused %.*s", sender.chars, (int)envelope->bytes,
                         payload);
    return weft_fail(WEFT_ERR_MISMATCH,
                     "%s: %s sent %" PRIu64
                     " elements of %s with tag %d, but the receive is for %zu of %s",
                     weft_call_shapes[receive->batch->kind].name, sender.chars, envelope->count,
                     weft_dtype_name(envelope->dtype), op->tag, op->buffer.count,
                     weft_dtype_name(op->buffer.dtype));
}

bool weft_match_accept(const weft_matcher *self, weft_transfer *receive,
                       const weft_envelope *envelope, const char *payload)
{
    const weft_buffer *buffer = &receive->op.buffer;

    receive->op.peer = envelope->sender;
    receive->rndv_id = envelope->rndv_id;
    receive->is_matched = true;
    if (receive->batch->refusal)
        return false;
    if (envelope->kind != WEFT_MESSAGE_REFUSAL && envelope->count == buffer->count &&
        envelope->dtype == buffer->dtype)
        return true;
    keep_first_error(receive->batch, describe_unfit(self, receive, envelope, payload));
    return false;
}

void weft_match_deliver(weft_matcher *self, weft_transfer *receive, const weft_envelope *envelope,
                        const char *payload)
{
    if (weft_match_accept(self, receive, envelope, payload) && envelope->count > 0)
        memcpy(receive->op.buffer.data, payload,
               weft_min(envelope->bytes, weft_transfer_bytes(receive)));
    weft_match_finish(self, receive);
}

static weft_list *list_of(weft_matcher *self, const weft_batch *batch)
{
    return batch->channel == WEFT_CHANNEL_COLLECTIVE ? &self->collective_batches : &self->batches;
}

/* `change` is 1 or -1. */
static void count(weft_matcher *self, const weft_batch *batch, int change)
{
    if (batch->channel != WEFT_CHANNEL_COLLECTIVE)
        self->transfers += (size_t)change * batch->count;
    if (batch->on_done && batch->has_local)
        self->asynchronous_local += (size_t)change;
    if (batch->on_done && batch->has_remote)
        self->asynchronous_remote += (size_t)change;
}

void weft_match_classify(const weft_matcher *self, weft_batch *batch)
{
    for (weft_transfer *each = batch->transfers; each < batch->transfers + batch->count; each++) {
        const bool is_any = each->op.peer == WEFT_ANY_RANK;
        const bool is_local = is_any || weft_monitor_local_rank(self->monitor, each->op.peer) >= 0;
        each->batch = batch;
        batch->has_receive |= each->op.kind == WEFT_RECV;
        batch->has_local |= is_local;
        batch->has_remote |= is_any ? self->monitor->remote != NULL : !is_local;
    }
}

void weft_match_add(weft_matcher *self, weft_batch *batch)
{
    batch->unfinished = batch->count + 1;
    weft_list_prepend(list_of(self, batch), &batch->link);
    count(self, batch, 1);
}

static void complete(weft_batch *batch)
{
    if (batch->node)
        weft_node_withdraw_wait(batch->node, WEFT_IN_TRANSFER);
    if (batch->on_done)
        batch->on_done(batch);
    else
        atomic_store_explicit(&batch->done, true, memory_order_release);
}

void weft_match_release(weft_matcher *self, weft_batch *batch)
{
    const bool is_blocking = !batch->on_done;

    if (--batch->unfinished > 0)
        return;
    weft_list_remove(list_of(self, batch), &batch->link);
    count(self, batch, -1);
    complete(batch);
    if (is_blocking) /* its caller may be asleep, if this is another thread */
        weft_match_wake_waiters(self);
}

void weft_match_cancel(weft_matcher *self, weft_transfer *receive, weft_status status)
{
    keep_first_error(receive->batch, status);
    weft_list_remove(&self->posted, &receive->link);
    weft_match_finish(self, receive);
}

void weft_match_fail_all(weft_matcher *self, weft_status status)
{
    weft_list *const lists[] = {&self->batches, &self->collective_batches};
    const weft_error cause = weft_error_capture(status);
    for (size_t i = 0; i < WEFT_COUNT_OF(lists); i++) {
        WEFT_FOR_EACH (weft_batch, batch, lists[i]) {
            batch->error = cause;
            batch->unfinished = 1;
            weft_match_release(self, batch);
        }
    }
}

void weft_batch_reject(weft_batch *batch, weft_status status)
{
    weft_error_keep(&batch->error, status);
    complete(batch);
}

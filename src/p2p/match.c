#include "call/batch.h"

#include "base/wait.h"
#include "call/diagnostics.h"

#include <inttypes.h>

void weft_batch_end(weft_batch *batch)
{
    if (batch->node)
        weft_node_withdraw_wait(batch->node, WEFT_IN_TRANSFER);
    if (batch->on_done)
        batch->on_done(batch);
    else
        atomic_store_explicit(&batch->done, true, memory_order_release);
}

void weft_batch_fail(weft_batch *batch, weft_status status)
{
    if (batch->error.status == WEFT_OK)
        weft_error_keep(&batch->error, status);
}

weft_status weft_batch_check_room(const weft_batch *batch, size_t unfinished)
{
    if (unfinished + batch->count <= WEFT_MAX_TRANSFERS)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_RESOURCE,
                     "%s: %zu sends and receives are unfinished, and %zu more pass the limit of %d",
                     weft_call_shapes[batch->kind].name, unfinished, batch->count,
                     WEFT_MAX_TRANSFERS);
}

void weft_batch_enlist(weft_batch *batch, weft_batch **list)
{
    batch->next = *list;
    batch->link = list;
    if (batch->next)
        batch->next->link = &batch->next;
    *list = batch;
    batch->unfinished = batch->count + 1;
    for (size_t i = 0; i < batch->count; i++)
        batch->transfers[i].batch = batch;
}

bool weft_receive_fits(weft_transfer *receive, uint64_t count, weft_dtype dtype,
                       const int *job_ranks)
{
    const weft_p2p_op *op = &receive->op;

    if (receive->batch->refusal)
        return false;
    if (count == op->buffer.count && dtype == op->buffer.dtype)
        return true;
    weft_batch_fail(receive->batch,
                    weft_fail(WEFT_ERR_MISMATCH,
                              "%s: %s sent %" PRIu64
                              " elements of %s with tag %d, but the receive is for %zu of %s",
                              weft_call_shapes[receive->batch->kind].name,
                              weft_rank_name(job_ranks, op->peer).chars, count,
                              weft_dtype_name(dtype), op->tag, op->buffer.count,
                              weft_dtype_name(op->buffer.dtype)));
    return false;
}

const weft_transfer *weft_batch_first_unfinished(const weft_batch *batch)
{
    const weft_transfer *transfer = batch->transfers;
    while (transfer->finished)
        transfer++;
    return transfer;
}

bool weft_batch_awaits(const weft_batch *batch, int rank, int self)
{
    for (const weft_transfer *each = batch->transfers; each < batch->transfers + batch->count;
         each++)
        if (!each->finished &&
            (each->op.peer == rank || (each->op.peer == WEFT_ANY_RANK && rank != self)))
            return true;
    return false;
}

/* The rank whose loss, or `or_closing` too, leaves the transfer without hope; or -1. */
static int lost_peer(const weft_transfer *transfer, const weft_losses *losses, bool or_closing)
{
    const bool any = transfer->op.peer == WEFT_ANY_RANK;
    int lost = -1;

    for (int rank = any ? 0 : transfer->op.peer;
         rank < (any ? losses->size : transfer->op.peer + 1); rank++) {
        if (rank == losses->rank)
            continue;
        if (!losses->is_lost(losses->context, rank) &&
            !(or_closing && losses->is_closing(losses->context, rank)))
            return -1;
        lost = rank;
    }
    return lost;
}

const weft_transfer *weft_batches_find_unreachable(const weft_batch *list,
                                                   const weft_losses *losses, int *lost)
{
    for (; list; list = list->next)
        for (size_t i = 0; i < list->count; i++)
            if (!list->transfers[i].finished &&
                (*lost = lost_peer(&list->transfers[i], losses, false)) >= 0)
                return &list->transfers[i];
    return NULL;
}

static bool is_unmatched_receive(const weft_transfer *transfer)
{
    return !transfer->finished && transfer->op.kind == WEFT_RECV && transfer->rndv_id == 0;
}

static bool is_awaited(const weft_batch *batch)
{
    return !batch->awaited || atomic_load(batch->awaited);
}

weft_transfer *weft_batches_find_orphan(const weft_batch *list, const weft_losses *losses,
                                        int *lost)
{
    for (; list; list = list->next)
        for (weft_transfer *each = list->transfers; each < list->transfers + list->count; each++)
            if (list->channel == WEFT_CHANNEL_USER && is_unmatched_receive(each) &&
                (*lost = lost_peer(each, losses, true)) >= 0 &&
                (!is_awaited(list) || lost_peer(each, losses, false) < 0))
                return each;
    return NULL;
}

static bool has_data(const weft_batch *batch)
{
    for (size_t i = 0; i < batch->count; i++)
        if (!batch->transfers[i].finished && !is_unmatched_receive(&batch->transfers[i]))
            return true;
    return false;
}

bool weft_batches_have_data(const weft_batch *list)
{
    while (list && !(list->on_done && has_data(list)))
        list = list->next;
    return list != NULL;
}

/* Since when nothing has happened that restarts the batch's clock. */
static uint64_t start_of_clock(const weft_batch *batch, bool has_called, uint64_t now)
{
    if (batch->idle_since == 0 || (has_called && !is_awaited(batch)))
        return now;
    if (!batch->waiting_since || has_data(batch))
        return batch->idle_since;
    /* A receive may stay posted, as for a request to stop, while nobody needs its message. */
    const uint64_t waiting_since = atomic_load(batch->waiting_since);
    return waiting_since == 0 ? now : weft_max(batch->idle_since, waiting_since);
}

weft_batch *weft_batches_find_late(weft_batch *list, bool has_called)
{
    const uint64_t now = weft_now();

    for (; list; list = list->next) {
        list->idle_since = start_of_clock(list, has_called, now);
        if (now >= weft_after(list->idle_since, list->timeout_ms))
            break;
    }
    return list;
}

static bool is_peer_of(const void *context, int rank)
{
    const weft_batch *batch = context;
    return weft_batch_awaits(batch, rank, batch->node->setup.rank);
}

void weft_batches_publish_wait(weft_batch *list, weft_node *node)
{
    weft_batch *oldest = NULL;

    for (; list; list = list->next)
        if (is_awaited(list))
            oldest = list;
    if (!oldest)
        return;
    const weft_p2p_op *op = &weft_batch_first_unfinished(oldest)->op;
    const weft_hop of_user = {.kind = op->kind == WEFT_SEND ? WEFT_CALL_SEND : WEFT_CALL_RECV,
                              .number = (uint64_t)op->tag};
    oldest->node = node;
    weft_node_publish_wait(node, WEFT_IN_TRANSFER,
                           oldest->channel == WEFT_CHANNEL_USER ? of_user
                                                                : (weft_hop){.kind = oldest->kind},
                           is_peer_of, oldest);
}

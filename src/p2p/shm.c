#include "p2p/shm.h"

#include <stdlib.h>

enum {
    /* A sender may be this many queues' worth of eager frames ahead of the receives. Then it offers
     * even small messages, which bounds the receiver's heap without refusing anything. */
    EAGER_QUEUES = 16,
    /* How long a peer that has been seen alive is trusted with eager messages. */
    TRUST_MS = 250,
};

typedef struct weft_early_message {
    struct weft_early_message *next;
    int sender;
    weft_frame frame;
    char payload[];
} weft_early_message;

static void list_append(weft_transfer_list *list, weft_transfer *transfer)
{
    transfer->next = NULL;
    *(list->first ? &list->last->next : &list->first) = transfer;
    list->last = transfer;
}

/* Removes the transfer after `previous`, or the first if that is NULL. */
static weft_transfer *list_remove(weft_transfer_list *list, weft_transfer *previous)
{
    weft_transfer **link = previous ? &previous->next : &list->first;
    weft_transfer *transfer = *link;

    *link = transfer->next;
    if (list->last == transfer)
        list->last = previous;
    return transfer;
}

static void finish_batch(weft_mailbox *box, weft_batch *batch)
{
    const bool blocking = !batch->on_done;

    *batch->link = batch->next;
    if (batch->next)
        batch->next->link = batch->link;
    box->transfers -= batch->count;
    weft_batch_end(batch);
    if (blocking) /* its caller may be asleep, if this is another thread */
        weft_eventcount_notify(&box->monitor->control->members[box->monitor->rank].fifo_eventcount);
}

static void finish(weft_mailbox *box, weft_transfer *transfer)
{
    transfer->finished = true;
    transfer->batch->idle_since = 0;
    if (--transfer->batch->unfinished == 0)
        finish_batch(box, transfer->batch);
}

/* ---- Receiving */

static bool matches(const weft_transfer *receive, int sender, const weft_frame *frame)
{
    return weft_receive_matches(receive, sender, frame->channel, frame->tag);
}

static bool fits(const weft_mailbox *box, weft_transfer *receive, const weft_frame *frame)
{
    return weft_receive_fits(receive, frame->count, frame->dtype, box->monitor->job_ranks);
}

/* Takes a message's payload from the heap if it came `early`, and otherwise from the queue. */
static void take_payload(weft_mailbox *box, weft_shm_peer *link, const weft_frame *frame,
                         const char *early, char *to)
{
    if (!early)
        weft_fifo_pop(&link->pair, &box->copier, frame, (weft_destination){to, false});
    else if (to && frame->bytes > 0)
        memcpy(to, early, frame->bytes);
}

static void meet(weft_mailbox *box, weft_transfer *receive, int sender, const weft_frame *frame,
                 const char *early)
{
    weft_shm_peer *link = &box->links[sender];

    receive->op.peer = sender;
    if (frame->kind == WEFT_FRAME_OFFER) {
        take_payload(box, link, frame, early, NULL);
        receive->rndv_id = frame->rndv_id;
        receive->declined = !fits(box, receive, frame);
        list_append(&link->unsent, receive);
        return;
    }
    if (frame->kind == WEFT_FRAME_REFUSAL) {
        char reason[WEFT_MESSAGE_BYTES] = "";
        take_payload(box, link, frame, early, reason);
        weft_batch_fail(receive->batch,
                        weft_fail(WEFT_ERR_REFUSED, "%s refused %s",
                                  weft_local_monitor_name(box->monitor, sender).chars, reason));
    } else {
        take_payload(box, link, frame, early,
                     fits(box, receive, frame) ? receive->op.buffer.data : NULL);
        link->matched_bytes += weft_frame_footprint(frame);
        atomic_store_explicit(&link->pair.in.fifo->matched, link->matched_bytes,
                              memory_order_relaxed);
    }
    finish(box, receive);
}

static void start_receive(weft_mailbox *box, weft_transfer *receive)
{
    for (weft_early_message **link = &box->early; *link; link = &(*link)->next) {
        weft_early_message *message = *link;
        if (!matches(receive, message->sender, &message->frame))
            continue;
        *link = message->next;
        if (!message->next)
            box->early_end = link;
        meet(box, receive, message->sender, &message->frame, message->payload);
        free(message);
        return;
    }
    list_append(&box->posted, receive);
}

static bool take_message(weft_mailbox *box, int sender, const weft_frame *frame)
{
    weft_transfer *previous = NULL;

    for (weft_transfer *each = box->posted.first; each; previous = each, each = each->next) {
        if (matches(each, sender, frame)) {
            meet(box, list_remove(&box->posted, previous), sender, frame, NULL);
            return true;
        }
    }
    weft_early_message *message =
        weft_calloc(sizeof *message + frame->bytes, "a message that came before its receive");
    if (!message) {
        weft_local_monitor_break(
            box->monitor, weft_fail(WEFT_ERR_RESOURCE, "%s %s",
                                    weft_local_monitor_name(box->monitor, box->monitor->rank).chars,
                                    weft_last_error()));
        return false;
    }
    message->sender = sender;
    message->frame = *frame;
    take_payload(box, &box->links[sender], frame, NULL, message->payload);
    *box->early_end = message;
    box->early_end = &message->next;
    return true;
}

static void take_answer(weft_mailbox *box, weft_shm_peer *link, const weft_frame *frame)
{
    weft_transfer *previous = NULL;

    for (weft_transfer *each = link->offered.first; each->rndv_id != frame->rndv_id;
         each = each->next)
        previous = each;
    weft_transfer *send = list_remove(&link->offered, previous);
    take_payload(box, link, frame, NULL, NULL);
    if (frame->kind == WEFT_FRAME_ACCEPT && weft_transfer_bytes(send) > 0)
        list_append(&link->streaming, send);
    else
        finish(box, send);
}

/* Counts a piece of the list's first transfer, which ends with its last. */
static void count_piece(weft_mailbox *box, weft_transfer_list *list, size_t bytes)
{
    weft_transfer *transfer = list->first;

    transfer->moved += bytes;
    transfer->batch->idle_since = 0;
    if (transfer->moved == weft_transfer_bytes(transfer))
        finish(box, list_remove(list, NULL));
}

static size_t next_piece(const weft_shm_peer *link, const weft_transfer *send)
{
    return weft_min(weft_transfer_bytes(send) - send->moved, weft_fifo_pair_chunk(&link->pair));
}

static char *rest_of(const weft_transfer *transfer)
{
    return (char *)transfer->op.buffer.data + transfer->moved;
}

static void take_piece(weft_mailbox *box, weft_shm_peer *link, const weft_frame *frame)
{
    const weft_transfer *receive = link->filling.first, *send = link->streaming.first;
    const weft_destination destination = {
        rest_of(receive), weft_copier_is_large(&box->copier, weft_transfer_bytes(receive))};

    if (send && next_piece(link, send) == frame->bytes &&
        weft_fifo_pop_push(&link->pair, &box->copier, frame, destination, rest_of(send)))
        count_piece(box, &link->streaming, frame->bytes);
    else
        weft_fifo_pop(&link->pair, &box->copier, frame, destination);
    count_piece(box, &link->filling, frame->bytes);
}

static bool take_frame(weft_mailbox *box, int peer)
{
    weft_shm_peer *link = &box->links[peer];
    weft_frame frame;

    /* With nothing unfinished, frames are better left in the queue than put on the heap. */
    if (!box->batches || !weft_fifo_peek(&link->pair, &frame))
        return false;
    if (frame.kind == WEFT_FRAME_DATA) {
        take_piece(box, link, &frame);
    } else if (frame.kind == WEFT_FRAME_ACCEPT || frame.kind == WEFT_FRAME_DECLINE) {
        take_answer(box, link, &frame);
    } else {
        return take_message(box, peer, &frame);
    }
    return true;
}

/* ---- Sending */

static bool may_send_eagerly(weft_shm_peer *link, const weft_frame *frame)
{
    const uint64_t after = link->eager_bytes + weft_frame_footprint(frame);

    if (frame->bytes > weft_fifo_pair_chunk(&link->pair))
        return false;
    if (after > link->eager_limit)
        link->eager_limit =
            atomic_load_explicit(&link->pair.out.fifo->matched, memory_order_relaxed) +
            EAGER_QUEUES * link->pair.ring_bytes;
    return after <= link->eager_limit;
}

/* An eager send to the dead would succeed. An offer stays unanswered, and so finds the loss. */
static bool seems_alive(const weft_mailbox *box, int peer)
{
    weft_shm_peer *link = &box->links[peer];
    const uint64_t now = weft_monotonic_coarse();

    if (now < weft_after(link->seen_alive, TRUST_MS))
        return atomic_load(&box->monitor->control->members[peer].state) == WEFT_PRESENT;
    if (weft_local_monitor_is_gone(box->monitor, peer))
        return false;
    link->seen_alive = now;
    return true;
}

static bool announce(weft_mailbox *box, weft_shm_peer *link, weft_transfer *send)
{
    const char *refusal = send->batch->refusal;
    weft_frame frame = {.kind = WEFT_FRAME_EAGER,
                        .channel = (uint8_t)send->batch->channel,
                        .dtype = send->op.buffer.dtype,
                        .tag = send->op.tag,
                        .count = send->op.buffer.count,
                        .bytes = (uint32_t)weft_min(weft_transfer_bytes(send), UINT32_MAX)};

    if (refusal) {
        frame.kind = WEFT_FRAME_REFUSAL;
        frame.bytes = (uint32_t)strnlen(refusal, WEFT_MESSAGE_BYTES - 1);
    } else if (!may_send_eagerly(link, &frame) || !seems_alive(box, send->op.peer)) {
        frame.kind = WEFT_FRAME_OFFER;
        frame.bytes = 0;
        frame.rndv_id = send->rndv_id = ++link->tickets;
    }
    if (!weft_fifo_push(&link->pair, &box->copier, &frame,
                        refusal ? refusal : send->op.buffer.data))
        return false;

    list_remove(&link->unsent, NULL);
    if (frame.kind == WEFT_FRAME_EAGER)
        link->eager_bytes += weft_frame_footprint(&frame);
    if (frame.kind == WEFT_FRAME_OFFER)
        list_append(&link->offered, send);
    else
        finish(box, send);
    return true;
}

static bool answer(weft_mailbox *box, weft_shm_peer *link, weft_transfer *receive)
{
    const weft_frame frame = {.kind = receive->declined ? WEFT_FRAME_DECLINE : WEFT_FRAME_ACCEPT,
                              .rndv_id = receive->rndv_id};

    if (!weft_fifo_push(&link->pair, &box->copier, &frame, NULL))
        return false;
    list_remove(&link->unsent, NULL);
    if (receive->declined || weft_transfer_bytes(receive) == 0)
        finish(box, receive);
    else
        list_append(&link->filling, receive);
    return true;
}

static bool send_piece(weft_mailbox *box, weft_shm_peer *link, const weft_transfer *send)
{
    const weft_frame frame = {.kind = WEFT_FRAME_DATA, .bytes = (uint32_t)next_piece(link, send)};

    /* While the peer streams too, its next piece brings a parcel, which beats the ring. */
    if (link->pair.swap_count == 0 && link->filling.first)
        return false;
    if (!weft_fifo_push(&link->pair, &box->copier, &frame, rest_of(send)))
        return false;
    count_piece(box, &link->streaming, frame.bytes);
    return true;
}

static bool give_frame(weft_mailbox *box, int peer)
{
    weft_shm_peer *link = &box->links[peer];
    weft_transfer *next = link->unsent.first;

    if (next)
        return next->op.kind == WEFT_SEND ? announce(box, link, next) : answer(box, link, next);
    return link->streaming.first && send_piece(box, link, link->streaming.first);
}

/* ---- Both */

/* Tells `peer` to look at the queue from this rank. Unused queues are never touched, and so take no
 * memory. */
static void use_link(weft_mailbox *box, int peer)
{
    const int rank = box->monitor->rank;
    const uint64_t bit = UINT64_C(1) << (peer % 64);

    if (!(box->used[peer / 64] & bit))
        atomic_fetch_or(&box->monitor->control->members[peer].senders[rank / 64],
                        UINT64_C(1) << (rank % 64));
    box->used[peer / 64] |= bit;
}

/* Gives and takes in turn, a bounded number of frames, so that no peer keeps the others waiting. */
static bool advance_link(weft_mailbox *box, int peer)
{
    int steps = 0;

    for (; box->batches && steps < 2 * WEFT_FIFO_CHUNKS; steps++) {
        const bool gave = give_frame(box, peer), took = take_frame(box, peer);
        if (!gave && !took)
            break;
        weft_eventcount_notify(&box->monitor->control->members[peer].fifo_eventcount);
    }
    return steps > 0;
}

bool weft_mailbox_advance(weft_mailbox *box)
{
    weft_rank_state *self = &box->monitor->control->members[box->monitor->rank];
    bool moved = false;

    for (int word = 0; word * 64 < box->monitor->size; word++) {
        uint64_t monitor = box->used[word] | atomic_load(&self->senders[word]);
        for (; monitor != 0; monitor &= monitor - 1) {
            const int peer = word * 64 + __builtin_ctzll(monitor);
            use_link(box, peer);
            moved |= advance_link(box, peer);
        }
    }
    return moved;
}

void weft_mailbox_post(weft_mailbox *box, weft_batch *batch)
{
    weft_batch_enlist(batch, &box->batches);
    box->transfers += batch->count;
    for (size_t i = 0; i < batch->count; i++) {
        weft_transfer *transfer = &batch->transfers[i];
        if (transfer->op.kind == WEFT_RECV) {
            start_receive(box, transfer);
        } else {
            use_link(box, transfer->op.peer);
            list_append(&box->links[transfer->op.peer].unsent, transfer);
        }
    }
    if (--batch->unfinished == 0)
        finish_batch(box, batch);
}

void weft_mailbox_cancel(weft_mailbox *box, weft_transfer *receive, weft_status status)
{
    weft_transfer *previous = NULL;

    for (weft_transfer *each = box->posted.first; each != receive; each = each->next)
        previous = each;
    weft_batch_fail(receive->batch, status);
    finish(box, list_remove(&box->posted, previous));
}

bool weft_mailbox_has_announced_all(const weft_mailbox *box)
{
    for (int peer = 0; peer < box->monitor->size; peer++)
        if (box->links[peer].unsent.first)
            return false;
    return true;
}

bool weft_mailbox_find_offer(const weft_mailbox *box, int *sender, int *tag)
{
    const weft_early_message *message = box->early;

    while (message && message->frame.kind != WEFT_FRAME_OFFER)
        message = message->next;
    if (message) {
        *sender = message->sender;
        *tag = message->frame.tag;
    }
    return message != NULL;
}

void weft_mailbox_fail_all(weft_mailbox *box, weft_status status)
{
    weft_error cause;

    weft_error_keep(&cause, status);
    box->posted = (weft_transfer_list){NULL, NULL};
    for (int peer = 0; peer < box->monitor->size; peer++) {
        weft_shm_peer *link = &box->links[peer];
        link->unsent = link->offered = link->streaming = link->filling = box->posted;
    }
    while (box->batches) {
        box->batches->error = cause;
        finish_batch(box, box->batches);
    }
}

weft_status weft_mailbox_open(weft_mailbox *box, weft_local_monitor *monitor)
{
    const weft_kernels *kernels;

    WEFT_TRY(weft_kernels_select(&kernels));
    *box = (weft_mailbox){.monitor = monitor,
                          .copier = weft_copier_for(kernels, monitor->size),
                          .early_end = &box->early};
    box->links = weft_calloc((size_t)monitor->size * sizeof *box->links, "a group's queues");
    if (!box->links)
        return WEFT_ERR_RESOURCE;
    for (int peer = 0; peer < monitor->size; peer++)
        box->links[peer].pair = weft_fifo_pair_between(monitor->segment, monitor->rank, peer);
    return WEFT_OK;
}

void weft_mailbox_close(weft_mailbox *box)
{
    while (box->early) {
        weft_early_message *message = box->early;
        box->early = message->next;
        free(message);
    }
    free(box->links);
}

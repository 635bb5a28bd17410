/* On one host an eager message is one frame, and a rank reads its FIFOs only while it has a batch.
 *
 * In a group across hosts, a send to a local rank completes as early as one over the network, since
 * a program cannot know which it makes. So eager messages there have the network's limits, and may
 * take several frames. A sender whose FIFO stays full asks the peer's progress thread to drain it.
 */
#include "p2p/shm.h"

#include "transport/shm/fifo.h"
#include "transport/shm/one_copy.h"
#include "transport/transport.h"

#include <stdlib.h>

enum {
    CREDIT_RINGS = 16, /* the credits on one host, in rings */
    /* After a peer was seen alive, it gets eager messages for this long without another check. */
    TRUST_MS = 250,
    /* A FIFO must stay full this long before a drain is asked for. A receiving peer is quicker. */
    DRAIN_DELAY_NS = 30000,
};

/* The state for one peer. An unfinished transfer is in one of these lists, or posted. */
typedef struct weft_shm_peer {
    weft_fifo_pair fifos;
    weft_rank_state *state;
    int rank, local_rank;
    weft_list send_queue;         /* sends before their envelope, and receives that owe an answer */
    weft_list awaiting_cts;       /* sends */
    weft_list sending, receiving; /* the data of a rendezvous, in the order of the CTSs */
    uint64_t last_rndv_id;
    uint64_t credits_used, credit_limit; /* by this rank, ever */
    uint64_t credits_returned;
    uint64_t seen_alive_at, full_since;
    bool is_unreadable; /* by one copy */

    /* The eager message that is arriving, which has either a receive or a place on the heap. */
    weft_transfer *eager_receive;
    weft_unexpected *eager_message;
    size_t eager_arrived;
} shm_peer;

static shm_peer *peer_of(const weft_shm_p2p *self, int rank)
{
    return &self->peers[weft_monitor_local_rank(self->matcher->monitor, rank)];
}

static bool spans_hosts(const weft_shm_p2p *self)
{
    return self->monitor->group_ranks != NULL;
}

static weft_transfer *first_of(const weft_list *list)
{
    return WEFT_ITEM(weft_transfer, list->first);
}

static bool has_batches(const weft_shm_p2p *self)
{
    return self->matcher->batches.first || self->matcher->collective_batches.first;
}

static weft_traffic traffic_of(const shm_peer *peer, const weft_transfer *send)
{
    return send->batch->has_receive || peer->receiving.first ? WEFT_TWO_WAY : WEFT_ONE_WAY;
}

/* One-way chunks are short, so that the receiver starts early. Two-way traffic keeps both ranks
 * busy anyway, and fills its swap buffers. */
static size_t next_chunk(const weft_shm_p2p *self, const shm_peer *peer, const weft_transfer *send,
                         bool has_swap_buffer)
{
    const size_t most = has_swap_buffer && traffic_of(peer, send) == WEFT_TWO_WAY
                            ? weft_min(self->tuning.chunk_bytes, peer->fifos.layout.swap_bytes)
                            : weft_fifo_pair_chunk(&peer->fifos);
    return weft_even_chunk(weft_transfer_bytes(send) - send->moved, most);
}

static char *rest_of(const weft_transfer *transfer)
{
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it takes a link for a whole object */
    char *data = transfer->op.buffer.data;
    return transfer->moved ? data + transfer->moved : data;
}

/* Counts a chunk of the list's first transfer, which finishes with its last chunk. */
static void count_chunk(weft_shm_p2p *self, weft_list *list, size_t bytes)
{
    weft_transfer *transfer = first_of(list);

    transfer->moved += bytes;
    transfer->batch->idle_since = 0;
    if (transfer->moved < weft_transfer_bytes(transfer))
        return;
    weft_list_pop(list);
    weft_match_finish(self->matcher, transfer);
}

/* ---- Receiving */

static void return_credits(shm_peer *peer, size_t bytes)
{
    peer->credits_returned += WEFT_ENVELOPE_CREDIT + bytes;
    atomic_store_explicit(&peer->fifos.in.fifo->credits_returned, peer->credits_returned,
                          memory_order_relaxed);
}

void weft_shm_p2p_receive(weft_shm_p2p *self, weft_transfer *receive, const weft_envelope *envelope,
                          const char *payload)
{
    shm_peer *peer = peer_of(self, envelope->sender);

    if (envelope->kind == WEFT_MESSAGE_RTS) {
        receive->is_rejected = !weft_match_accept(self->matcher, receive, envelope, NULL);
        if (envelope->bytes > 0)
            memcpy(&receive->source, payload, sizeof receive->source);
        weft_list_append(&peer->send_queue, &receive->link);
        return;
    }
    if (envelope->kind == WEFT_MESSAGE_EAGER)
        return_credits(peer, envelope->bytes);
    weft_match_deliver(self->matcher, receive, envelope, payload);
}

static void pop(weft_shm_p2p *self, shm_peer *peer, const weft_frame *frame, char *to)
{
    weft_fifo_pop(&peer->fifos, &self->copier, frame, (weft_destination){to, false});
}

static void take_eager_frame(weft_shm_p2p *self, shm_peer *peer, const weft_frame *frame)
{
    weft_transfer *receive = peer->eager_receive;

    pop(self, peer, frame, receive->is_rejected ? NULL : rest_of(receive));
    receive->moved += frame->bytes;
    if (receive->moved < frame->total_bytes)
        return;
    peer->eager_receive = NULL;
    return_credits(peer, receive->moved);
    weft_match_finish(self->matcher, receive);
}

/* The message is matched only when it is complete, so a receive never finds half of one. */
static void take_unexpected_frame(weft_shm_p2p *self, shm_peer *peer, const weft_frame *frame)
{
    weft_unexpected *message = peer->eager_message;

    pop(self, peer, frame, message->payload + peer->eager_arrived);
    peer->eager_arrived += frame->bytes;
    if (peer->eager_arrived < message->envelope.bytes)
        return;
    peer->eager_message = NULL;
    peer->eager_arrived = 0;
    weft_transfer *receive = weft_match_posted(self->matcher, &message->envelope);
    if (!receive) {
        weft_list_append(&self->matcher->unexpected, &message->link);
        return;
    }
    weft_shm_p2p_receive(self, receive, &message->envelope, message->payload);
    free(message);
}

static bool take_envelope(weft_shm_p2p *self, shm_peer *peer, const weft_frame *frame)
{
    const bool is_rts = frame->kind == WEFT_MESSAGE_RTS;
    const weft_envelope envelope = {frame->kind,
                                    frame->channel,
                                    peer->rank,
                                    frame->tag,
                                    frame->dtype,
                                    frame->count,
                                    is_rts ? frame->rndv_id : 0,
                                    is_rts ? frame->bytes : frame->total_bytes};
    /* A refusal's text needs a buffer, so it always takes the heap. */
    weft_transfer *receive =
        frame->kind == WEFT_MESSAGE_REFUSAL ? NULL : weft_match_posted(self->matcher, &envelope);

    if (!receive) {
        if (!(peer->eager_message = weft_match_create_unexpected(self->matcher, &envelope)))
            return false;
        take_unexpected_frame(self, peer, frame);
    } else if (is_rts) {
        char address[sizeof receive->source];
        pop(self, peer, frame, address);
        weft_shm_p2p_receive(self, receive, &envelope, address);
    } else {
        receive->is_rejected = !weft_match_accept(self->matcher, receive, &envelope, NULL);
        peer->eager_receive = receive;
        take_eager_frame(self, peer, frame);
    }
    return true;
}

static void take_answer(weft_shm_p2p *self, shm_peer *peer, const weft_frame *frame)
{
    pop(self, peer, frame, NULL);
    WEFT_FOR_EACH (weft_transfer, send, &peer->awaiting_cts) {
        if (send->rndv_id != frame->rndv_id)
            continue;
        weft_list_remove(&peer->awaiting_cts, &send->link);
        if (frame->kind == WEFT_MESSAGE_CTS)
            weft_list_append(&peer->sending, &send->link);
        else
            weft_match_finish(self->matcher, send);
        return;
    }
}

static void take_data(weft_shm_p2p *self, shm_peer *peer, const weft_frame *frame)
{
    const weft_transfer *receive = first_of(&peer->receiving), *send = first_of(&peer->sending);
    const weft_destination destination = {
        rest_of(receive), weft_copier_bypasses_cache(&self->copier, weft_transfer_bytes(receive))};

    if (send && next_chunk(self, peer, send, true) == frame->bytes &&
        weft_fifo_pop_push(&peer->fifos, &self->copier, frame, destination, rest_of(send)))
        count_chunk(self, &peer->sending, frame->bytes);
    else
        weft_fifo_pop(&peer->fifos, &self->copier, frame, destination);
    count_chunk(self, &peer->receiving, frame->bytes);
}

static bool take_frame(weft_shm_p2p *self, shm_peer *peer)
{
    weft_frame frame;

    if (!weft_fifo_peek(&peer->fifos, &frame))
        return false;
    if (frame.kind == WEFT_MESSAGE_DATA)
        take_data(self, peer, &frame);
    else if (frame.kind == WEFT_MESSAGE_CTS || frame.kind == WEFT_MESSAGE_FIN)
        take_answer(self, peer, &frame);
    else if (peer->eager_receive)
        take_eager_frame(self, peer, &frame);
    else if (peer->eager_message)
        take_unexpected_frame(self, peer, &frame);
    else
        return take_envelope(self, peer, &frame);
    return true;
}

/* ---- Sending */

/* An eager send to a dead peer would report success. Rendezvous gets no CTS, and so the wait
 * detects the loss. */
static bool seems_alive(const weft_shm_p2p *self, shm_peer *peer)
{
    const weft_remote_monitor *remote = self->matcher->monitor->remote;
    const bool knows_a_death = remote && weft_remote_monitor_first_dead(remote) >= 0;
    const uint64_t now = weft_monotonic_coarse();

    if (now < weft_after(peer->seen_alive_at, TRUST_MS) && !knows_a_death)
        return atomic_load(&peer->state->state) == WEFT_PRESENT;
    if (weft_local_monitor_is_gone(self->monitor, peer->local_rank))
        return false;
    peer->seen_alive_at = now;
    return true;
}

static bool offers_one_copy(const weft_shm_p2p *self, const shm_peer *peer,
                            const weft_transfer *send)
{
    return peer->local_rank != self->monitor->rank &&
           weft_tuning_prefers_one_copy(&self->tuning, traffic_of(peer, send),
                                        weft_transfer_bytes(send));
}

static bool has_credits(const weft_shm_p2p *self, shm_peer *peer, size_t bytes)
{
    const uint64_t needed = peer->credits_used + WEFT_ENVELOPE_CREDIT + bytes;

    if (needed > peer->credit_limit)
        peer->credit_limit =
            atomic_load_explicit(&peer->fifos.out.fifo->credits_returned, memory_order_relaxed) +
            self->credits;
    return needed <= peer->credit_limit;
}

/* A batch that also receives must wait for a peer anyway. So its larger sends skip the rendezvous
 * too, if they fit at once, and leave room and credits for small ones. */
static bool fits_at_once(const weft_shm_p2p *self, shm_peer *peer, const weft_transfer *send)
{
    const size_t bytes = weft_transfer_bytes(send);

    return send->batch->has_receive && !offers_one_copy(self, peer, send) &&
           (bytes == next_chunk(self, peer, send, peer->fifos.swap_count > 0) ||
            weft_fifo_has_room(&peer->fifos, bytes + 2 * weft_fifo_pair_chunk(&peer->fifos))) &&
           has_credits(self, peer, bytes + self->credits / 4 * 3);
}

static bool may_send_eagerly(const weft_shm_p2p *self, shm_peer *peer, const weft_transfer *send)
{
    const size_t bytes = weft_transfer_bytes(send);
    const bool is_small = bytes <= weft_fifo_pair_chunk(&peer->fifos) ||
                          (spans_hosts(self) && send->batch->channel != WEFT_CHANNEL_COLLECTIVE &&
                           bytes <= WEFT_TRANSPORT_EAGER_BYTES);

    return (is_small ? has_credits(self, peer, bytes) : fits_at_once(self, peer, send)) &&
           seems_alive(self, peer);
}

/* Pushes an envelope, or the next frame of an eager message. */
static bool push_envelope(weft_shm_p2p *self, shm_peer *peer, weft_transfer *send)
{
    const char *refusal = send->batch->refusal, *payload = refusal ? refusal : rest_of(send);
    const uint64_t address = (uintptr_t)payload;
    weft_frame frame = {.kind = WEFT_MESSAGE_EAGER,
                        .channel = (uint8_t)send->batch->channel,
                        .dtype = send->op.buffer.dtype,
                        .tag = send->op.tag,
                        .count = send->op.buffer.count};

    if (refusal) {
        frame.kind = WEFT_MESSAGE_REFUSAL;
        frame.total_bytes = frame.bytes = (uint32_t)strnlen(refusal, WEFT_MESSAGE_BYTES - 1);
    } else if (send->moved > 0 || may_send_eagerly(self, peer, send)) {
        frame.total_bytes = weft_transfer_bytes(send);
        frame.bytes = (uint32_t)next_chunk(self, peer, send, peer->fifos.swap_count > 0);
    } else {
        frame.kind = WEFT_MESSAGE_RTS;
        frame.rndv_id = send->rndv_id = ++peer->last_rndv_id;
        frame.bytes = offers_one_copy(self, peer, send) ? sizeof address : 0;
        payload = (const char *)&address;
    }
    if (!weft_fifo_push(&peer->fifos, &self->copier, &frame, payload))
        return false;

    if (frame.kind == WEFT_MESSAGE_EAGER) {
        peer->credits_used += (send->moved == 0 ? WEFT_ENVELOPE_CREDIT : 0) + frame.bytes;
        count_chunk(self, &peer->send_queue, frame.bytes);
        return true;
    }
    weft_list_pop(&peer->send_queue);
    if (refusal)
        weft_match_finish(self->matcher, send);
    else
        weft_list_append(&peer->awaiting_cts, &send->link);
    return true;
}

/* After one failure, the peer's messages are all staged. */
static void try_one_copy(weft_shm_p2p *self, shm_peer *peer, weft_transfer *receive)
{
    const size_t bytes = weft_transfer_bytes(receive);

    peer->is_unreadable =
        !weft_one_copy_read(self->monitor->segment, self->monitor->rank, peer->local_rank,
                            receive->op.buffer.data, receive->source, bytes);
    receive->moved = peer->is_unreadable ? 0 : bytes;
    receive->source = 0;
}

static bool push_answer(weft_shm_p2p *self, shm_peer *peer, weft_transfer *receive)
{
    if (receive->source != 0 && !receive->is_rejected && !peer->is_unreadable)
        try_one_copy(self, peer, receive);
    const bool wants_data = !receive->is_rejected && receive->moved < weft_transfer_bytes(receive);
    const weft_frame frame = {.kind = wants_data ? WEFT_MESSAGE_CTS : WEFT_MESSAGE_FIN,
                              .rndv_id = receive->rndv_id};

    if (!weft_fifo_push(&peer->fifos, &self->copier, &frame, NULL))
        return false;
    weft_list_pop(&peer->send_queue);
    if (wants_data)
        weft_list_append(&peer->receiving, &receive->link);
    else
        weft_match_finish(self->matcher, receive);
    return true;
}

static bool push_data(weft_shm_p2p *self, shm_peer *peer, const weft_transfer *send)
{
    const weft_frame frame = {
        .kind = WEFT_MESSAGE_DATA,
        .bytes = (uint32_t)next_chunk(self, peer, send, peer->fifos.swap_count > 0)};

    /* While the peer sends too, its next chunk brings a swap buffer, which is faster than the ring.
     */
    if (peer->fifos.swap_count == 0 && peer->receiving.first)
        return false;
    if (!weft_fifo_push(&peer->fifos, &self->copier, &frame, rest_of(send)))
        return false;
    count_chunk(self, &peer->sending, frame.bytes);
    return true;
}

static void request_drain(weft_shm_p2p *self, shm_peer *peer)
{
    if (peer->full_since == WEFT_NEVER) /* requested already */
        return;
    const uint64_t now = weft_monotonic();
    if (peer->full_since == 0)
        peer->full_since = now;
    if (now - peer->full_since < DRAIN_DELAY_NS) {
        self->is_stalled = true;
        return;
    }
    peer->full_since = WEFT_NEVER;
    atomic_store(&peer->state->needs_drain, true);
    weft_eventcount_notify(&peer->state->thread_eventcount);
}

static bool push_frame(weft_shm_p2p *self, shm_peer *peer)
{
    weft_transfer *next = first_of(&peer->send_queue);

    if (!next)
        return peer->sending.first && push_data(self, peer, first_of(&peer->sending));
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): it takes a link for a whole object */
    const bool pushed = next->op.kind == WEFT_SEND ? push_envelope(self, peer, next)
                                                   : push_answer(self, peer, next);
    if (pushed)
        peer->full_since = 0;
    else if (spans_hosts(self))
        request_drain(self, peer);
    return pushed;
}

/* ---- Progress */

/* Sets a peer up, and tells it to poll the FIFO from this rank. Unused peers and their FIFOs are
 * never touched, and so take no memory. */
WEFT_SLOW_PATH static void open_peer(weft_shm_p2p *self, int local_rank)
{
    const weft_local_monitor *monitor = self->monitor;
    const int rank = monitor->rank;

    self->peers[local_rank] =
        (shm_peer){weft_fifo_pair_between(monitor->segment, rank, local_rank),
                   &monitor->control->members[(unsigned)local_rank],
                   weft_monitor_group_rank(self->matcher->monitor, local_rank), local_rank};
    weft_ranks_add(self->used, local_rank);
    atomic_fetch_or(&weft_segment_senders(monitor->segment, local_rank)[rank / 64],
                    UINT64_C(1) << rank % 64);
}

static shm_peer *use_peer(weft_shm_p2p *self, int local_rank)
{
    if (!weft_ranks_have(self->used, local_rank))
        open_peer(self, local_rank);
    return &self->peers[local_rank];
}

void weft_shm_p2p_send(weft_shm_p2p *self, weft_transfer *send)
{
    shm_peer *peer = use_peer(self, weft_monitor_local_rank(self->matcher->monitor, send->op.peer));

    weft_list_append(&peer->send_queue, &send->link);
    if (peer->send_queue.first == &send->link && push_frame(self, peer))
        weft_eventcount_notify(&peer->state->fifo_eventcount);
}

/* Pushes and pops alternately. The steps are bounded, so that no peer starves the others. Without a
 * batch, frames stay in the FIFO, which saves their copy to the heap. */
static bool progress_peer(weft_shm_p2p *self, shm_peer *peer, bool drains)
{
    const size_t limit =
        drains ? weft_fifo_cells(peer->fifos.layout) : 2 * (size_t)WEFT_FIFO_CHUNKS;
    size_t steps = 0;

    for (; (drains || has_batches(self)) && steps < limit; steps++) {
        const bool pushed = push_frame(self, peer);
        const bool popped = (drains || has_batches(self)) && take_frame(self, peer);
        if (!pushed && !popped)
            break;
        weft_eventcount_notify(&peer->state->fifo_eventcount);
    }
    return steps > 0;
}

bool weft_shm_p2p_progress(weft_shm_p2p *self)
{
    weft_rank_state *own = weft_local_monitor_own_state(self->monitor);
    const bool drains = atomic_load_explicit(&own->needs_drain, memory_order_relaxed) &&
                        atomic_exchange(&own->needs_drain, false);
    bool moved = false;

    self->is_stalled = false;
    for (int word = 0; (drains || has_batches(self)) && word * 64 < self->monitor->size; word++) {
        uint64_t active = self->used[word] | atomic_load(&self->senders[word]);
        for (; active != 0; active &= active - 1)
            moved |=
                progress_peer(self, use_peer(self, word * 64 + __builtin_ctzll(active)), drains);
    }
    return moved || self->is_stalled;
}

bool weft_shm_p2p_has_sent_all_envelopes(const weft_shm_p2p *self)
{
    for (int peer = 0; peer < self->monitor->size; peer++)
        if (weft_ranks_have(self->used, peer) && self->peers[peer].send_queue.first)
            return false;
    return true;
}

weft_status weft_shm_p2p_open(weft_shm_p2p *self, weft_matcher *matcher)
{
    weft_local_monitor *monitor = &matcher->monitor->local;

    *self = (weft_shm_p2p){matcher, monitor,
                           .senders = weft_segment_senders(monitor->segment, monitor->rank)};
    self->credits = spans_hosts(self) ? WEFT_CREDIT_BYTES
                                      : CREDIT_RINGS * monitor->segment->fifo_layout.ring_bytes;
    self->peers = weft_calloc((size_t)monitor->size * sizeof *self->peers +
                                  weft_rank_words(monitor->size) * sizeof *self->used,
                              "a group's queues");
    if (!self->peers)
        return WEFT_ERR_RESOURCE;
    self->used = (uint64_t *)(self->peers + monitor->size);
    return WEFT_OK;
}

void weft_shm_p2p_close(weft_shm_p2p *self)
{
    for (int peer = 0; self->peers && peer < self->monitor->size; peer++)
        if (weft_ranks_have(self->used, peer))
            free(self->peers[peer].eager_message);
    free(self->peers);
}

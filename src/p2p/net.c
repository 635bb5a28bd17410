#include "p2p/net.h"

#include <stdlib.h>
#include <string.h>

enum {
    FRAGMENTS_IN_FLIGHT = 2,
    /* Eager fragments complete at once while the receiver keeps up. One in this many is
     * synchronous, or a long send would hold the lock to its end. */
    SYNCHRONOUS_PERIOD = 8,
};

typedef struct weft_net_peer {
    uint32_t envelopes_sent, envelopes_received; /* an RTS's number is its rendezvous id */
    size_t credits_used;                         /* by this rank, and not yet returned */
    size_t credits_owed;                         /* to the peer, for messages that have matched */
} net_peer;

/* A send, or a rendezvous receive, in progress. */
typedef struct request {
    weft_link link;
    weft_net_p2p *owner;
    weft_transfer *transfer;
    char *data;            /* NULL: the data is discarded */
    size_t bytes, started; /* of the data */
    int unfinished;        /* fragments */
    weft_fragment envelope, cts, fin, in_flight[FRAGMENTS_IN_FLIGHT];
} request;

static void on_fragment_done(weft_fragment *fragment);

static void post(request *self, weft_fragment *slot, weft_fragment fragment)
{
    fragment.peer = self->transfer->op.peer;
    fragment.on_done = on_fragment_done;
    fragment.context = self;
    *slot = fragment;
    self->unfinished++;
    weft_fragments_post(&self->owner->fragments, slot);
}

static void post_next_data(request *self, weft_fragment *slot)
{
    const weft_span span =
        weft_span_window((weft_span){0, self->bytes}, self->started, WEFT_FRAGMENT_BYTES);
    const uint32_t part = (uint32_t)(span.start / WEFT_FRAGMENT_BYTES);

    self->started += span.count;
    if (span.count > 0)
        post(self, slot,
             (weft_fragment){
                 .header = {.kind = WEFT_MESSAGE_DATA, .id = self->transfer->rndv_id, .part = part},
                 .direction = self->transfer->op.kind,
                 .data = self->data ? self->data + span.start : NULL,
                 .bytes = span.count,
                 .is_synchronous = part > 0 && part % SYNCHRONOUS_PERIOD == 0});
}

static void start_data(request *self)
{
    for (size_t i = 0; i < FRAGMENTS_IN_FLIGHT; i++)
        post_next_data(self, &self->in_flight[i]);
}

/* Prepares for `data`, and sends or awaits the CTS. That tells the sender that the receives are
 * posted, so the data can be eager without filling the receiver's heap. */
static void post_cts(request *self, weft_p2p_kind direction, char *data, size_t bytes)
{
    self->data = data;
    self->bytes = bytes;
    post(self, &self->cts,
         (weft_fragment){.header = {.kind = WEFT_MESSAGE_CTS, .id = self->transfer->rndv_id},
                         .direction = direction});
}

/* Sends or awaits the FIN, so that a completed send has been received, and survives its sender. */
static void post_fin(request *self, weft_p2p_kind direction)
{
    post(self, &self->fin,
         (weft_fragment){.header = {.kind = WEFT_MESSAGE_FIN, .id = self->transfer->rndv_id},
                         .direction = direction,
                         .may_fail = direction == WEFT_SEND});
}

/* After a failure the transfer stays unfinished, until the loss of its peer breaks the group. */
static void on_fragment_done(weft_fragment *fragment)
{
    request *self = fragment->context;

    if (fragment->state == WEFT_FAILED && !fragment->may_fail)
        return;
    self->transfer->batch->idle_since = 0;
    if (fragment->header.kind == WEFT_MESSAGE_DATA)
        post_next_data(self, fragment);
    else if (fragment == &self->cts && fragment->direction == WEFT_RECV)
        start_data(self);
    if (self->unfinished == 1 && self->transfer->op.kind == WEFT_RECV && fragment != &self->fin)
        post_fin(self, WEFT_SEND);
    if (--self->unfinished > 0)
        return;
    weft_list_remove(&self->owner->requests, &self->link);
    weft_match_finish(self->owner->matcher, self->transfer);
    free(self);
}

static request *create_request(weft_net_p2p *owner, weft_transfer *transfer)
{
    request *self = weft_calloc(sizeof *self, "a transfer");

    if (!self) {
        weft_monitor_fail(owner->matcher->monitor, WEFT_ERR_RESOURCE);
        return NULL;
    }
    self->owner = owner;
    self->transfer = transfer;
    weft_list_append(&owner->requests, &self->link);
    return self;
}

WEFT_SLOW_PATH void weft_net_p2p_send(weft_net_p2p *self, weft_transfer *send)
{
    const weft_p2p_op *op = &send->op;
    const char *refusal = send->batch->refusal;
    const size_t bytes = weft_transfer_bytes(send);
    net_peer *peer = &self->peers[op->peer];
    request *sending = create_request(self, send);
    weft_fragment envelope = {.header = {.kind = WEFT_MESSAGE_RTS,
                                         .channel = (uint8_t)send->batch->channel,
                                         .dtype = op->buffer.dtype,
                                         .tag = op->tag,
                                         .part = peer->envelopes_sent++,
                                         .count = op->buffer.count},
                              .direction = WEFT_SEND};

    if (!sending)
        return;
    if (refusal) {
        envelope.header.kind = WEFT_MESSAGE_REFUSAL;
        envelope.data = (char *)refusal;
        envelope.bytes = strnlen(refusal, WEFT_MESSAGE_BYTES - 1);
    } else if (bytes <= WEFT_TRANSPORT_EAGER_BYTES &&
               peer->credits_used + WEFT_ENVELOPE_CREDIT + bytes <= WEFT_CREDIT_BYTES) {
        envelope.header.kind = WEFT_MESSAGE_EAGER;
        envelope.data = op->buffer.data;
        envelope.bytes = bytes;
        peer->credits_used += WEFT_ENVELOPE_CREDIT + bytes;
    }
    send->rndv_id = envelope.header.part;
    post(sending, &sending->envelope, envelope);
    if (envelope.header.kind == WEFT_MESSAGE_RTS) {
        post_cts(sending, WEFT_RECV, op->buffer.data, bytes);
        post_fin(sending, WEFT_RECV);
    }
}

static void return_credits(weft_net_p2p *self, int sender, size_t bytes)
{
    net_peer *peer = &self->peers[sender];

    peer->credits_owed += WEFT_ENVELOPE_CREDIT + bytes;
    if (peer->credits_owed < WEFT_CREDIT_BYTES / 4)
        return;
    weft_fragments_send_copy(
        &self->fragments, sender,
        (weft_fragment_header){.kind = WEFT_MESSAGE_CREDIT, .count = peer->credits_owed}, NULL, 0);
    peer->credits_owed = 0;
}

WEFT_SLOW_PATH void weft_net_p2p_receive(weft_net_p2p *self, weft_transfer *receive,
                                         const weft_envelope *envelope, const char *payload)
{
    if (envelope->kind == WEFT_MESSAGE_EAGER)
        return_credits(self, envelope->sender, envelope->bytes);
    if (envelope->kind != WEFT_MESSAGE_RTS) {
        weft_match_deliver(self->matcher, receive, envelope, payload);
        return;
    }
    const bool takes_data = weft_match_accept(self->matcher, receive, envelope, NULL);
    request *receiving = create_request(self, receive);
    if (!receiving)
        return;
    post_cts(receiving, WEFT_SEND, takes_data ? receive->op.buffer.data : NULL,
             envelope->count * weft_dtype_size(envelope->dtype));
    start_data(receiving);
}

static void on_envelope(weft_fragments *fragments, const weft_fragment_header *header,
                        const char *payload, size_t bytes)
{
    weft_net_p2p *self = (weft_net_p2p *)fragments;
    net_peer *peer = &self->peers[header->sender];

    if (header->kind == WEFT_MESSAGE_CREDIT) {
        peer->credits_used -= header->count;
        return;
    }
    /* One rail keeps envelopes in order, but UCX does not promise it, and a swap would be silent.
     */
    if (header->part != peer->envelopes_received++) {
        weft_monitor_fail(
            fragments->monitor,
            weft_fail(WEFT_ERR_SYSTEM, "got rank %d's messages out of order", header->sender));
        return;
    }
    const weft_envelope envelope = {header->kind,  header->channel, header->sender, header->tag,
                                    header->dtype, header->count,   header->part,   bytes};
    weft_transfer *receive = weft_match_posted(self->matcher, &envelope);
    if (receive) {
        weft_net_p2p_receive(self, receive, &envelope, payload);
        return;
    }
    weft_unexpected *message = weft_match_create_unexpected(self->matcher, &envelope);
    if (message && bytes > 0)
        memcpy(message->payload, payload, bytes);
    if (message)
        weft_list_append(&self->matcher->unexpected, &message->link);
}

weft_status weft_net_p2p_open(weft_net_p2p *self, weft_matcher *matcher,
                              weft_transport_context *context, uint64_t token)
{
    self->fragments.monitor = matcher->monitor;
    self->fragments.on_envelope = on_envelope;
    self->matcher = matcher;
    self->peers =
        weft_calloc((size_t)matcher->monitor->names.size * sizeof *self->peers, "a group's links");
    return self->peers ? weft_fragments_open(&self->fragments, context, token) : WEFT_ERR_RESOURCE;
}

void weft_net_p2p_close(weft_net_p2p *self)
{
    weft_fragments_close(&self->fragments);
    for (weft_link *link; (link = weft_list_pop(&self->requests));)
        free(WEFT_ITEM(request, link));
    free(self->peers);
    self->peers = NULL;
}

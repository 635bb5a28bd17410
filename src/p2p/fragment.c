#include "p2p/fragment.h"

#include <stdlib.h>
#include <string.h>

_Static_assert(sizeof(weft_fragment_header) == WEFT_TRANSPORT_HEADER_BYTES, "the header fits");

/* When a connection fails, the failure event that explains it usually follows within this. */
enum { ERROR_GRACE_MS = 3000 };

typedef struct weft_peer_queues {
    weft_list posted;     /* receives whose fragment has not arrived */
    weft_list unexpected; /* copies of fragments that have no receive yet */
    uint64_t last_arrival_at, error_since;
} peer_queues;

/* A fragment that this file owns. */
typedef struct fragment_copy {
    weft_fragment fragment;
    weft_link link;
    char bytes[];
} fragment_copy;

static weft_fragment *take_by_id(weft_list *list, const weft_fragment_header *header)
{
    WEFT_FOR_EACH (weft_fragment, each, list) {
        if (each->header.kind == header->kind && each->header.id == header->id &&
            each->header.part == header->part) {
            weft_list_remove(list, &each->link);
            return each;
        }
    }
    return NULL;
}

/* The fragment's own callback runs later, since the transport may not be used from its callbacks.
 */
static void complete(weft_completion *completion, bool succeeded)
{
    weft_fragment *fragment = (weft_fragment *)completion;

    fragment->succeeded = succeeded;
    weft_list_append(&fragment->owner->completed, &fragment->link);
}

static void free_copy(weft_fragment *fragment)
{
    fragment_copy *copy = (fragment_copy *)fragment;

    weft_list_remove(&fragment->owner->copies, &copy->link);
    free(copy);
}

static weft_fragment *make_copy(weft_fragments *self, weft_fragment fragment, const void *data)
{
    fragment_copy *copy = malloc(sizeof *copy + fragment.bytes);

    if (!copy) {
        weft_monitor_fail(self->monitor,
                          weft_fail(WEFT_ERR_RESOURCE, "cannot allocate %zu bytes for a message",
                                    fragment.bytes));
        return NULL;
    }
    fragment.data = copy->bytes;
    fragment.on_done = free_copy;
    fragment.owner = self;
    copy->fragment = fragment;
    weft_list_append(&self->copies, &copy->link);
    if (fragment.bytes > 0)
        memcpy(copy->bytes, data, fragment.bytes);
    return &copy->fragment;
}

/* Gives a receive its fragment, which has either `data` or a rendezvous descriptor. */
static void fill(weft_fragments *self, weft_fragment *receive, const void *data, void *rndv_desc,
                 size_t bytes)
{
    if (bytes > receive->bytes) {
        weft_monitor_fail(self->monitor,
                          weft_fail(WEFT_ERR_SYSTEM, "got %zu bytes from rank %d instead of %zu",
                                    bytes, receive->peer, receive->bytes));
        return;
    }
    receive->bytes = bytes;
    receive->rndv_desc = rndv_desc;
    if (rndv_desc) {
        weft_list_append(&self->send_queue, &receive->link);
        return;
    }
    if (receive->data && data)
        memcpy(receive->data, data, bytes);
    complete(&receive->completion, true);
}

/* Only a refused or mismatched collective leaves fragments over, and those are always eager. */
static bool is_stale(const weft_fragments *self, const weft_fragment_header *header)
{
    return header->kind == WEFT_MESSAGE_COLLECTIVE && header->id < self->collective_id;
}

static bool has_receive(const weft_fragment_header *header)
{
    return header->kind == WEFT_MESSAGE_CTS || header->kind == WEFT_MESSAGE_DATA ||
           header->kind == WEFT_MESSAGE_FIN || header->kind == WEFT_MESSAGE_COLLECTIVE;
}

static void on_arrival(void *argument, const void *raw, void *data, size_t bytes, bool is_rndv)
{
    weft_fragments *self = argument;
    weft_fragment_header header;

    memcpy(&header, raw, sizeof header);
    if (!self->transport || header.sender < 0 || header.sender >= self->monitor->names.size ||
        is_stale(self, &header))
        return;
    peer_queues *peer = &self->peers[header.sender];
    peer->last_arrival_at = weft_now();
    if (!has_receive(&header)) {
        self->on_envelope(self, &header, data, is_rndv ? 0 : bytes);
        self->has_completed = true;
        return;
    }
    weft_fragment *fragment = take_by_id(&peer->posted, &header);
    if (fragment) {
        fill(self, fragment, data, is_rndv ? data : NULL, bytes);
        return;
    }
    fragment = make_copy(self,
                         (weft_fragment){.header = header,
                                         .direction = WEFT_RECV,
                                         .peer = header.sender,
                                         .bytes = is_rndv ? 0 : bytes,
                                         .rndv_desc = is_rndv ? data : NULL},
                         data);
    if (fragment) {
        fragment->bytes = bytes;
        weft_list_append(&peer->unexpected, &fragment->link);
    }
}

void weft_fragments_post(weft_fragments *self, weft_fragment *fragment)
{
    fragment->completion.on_done = complete;
    fragment->owner = self;
    fragment->header.sender = (int16_t)self->monitor->names.rank;
    if (!self->transport)
        return;
    if (fragment->direction == WEFT_SEND) {
        weft_list_append(&self->send_queue, &fragment->link);
        return;
    }
    peer_queues *peer = &self->peers[fragment->peer];
    weft_fragment *arrived = take_by_id(&peer->unexpected, &fragment->header);
    if (arrived) {
        fill(self, fragment, arrived->data, arrived->rndv_desc, arrived->bytes);
        free_copy(arrived);
    } else {
        weft_list_append(&peer->posted, &fragment->link);
    }
}

void weft_fragments_send_copy(weft_fragments *self, int peer, weft_fragment_header header,
                              const void *data, size_t bytes)
{
    const weft_fragment send = {
        .header = header, .direction = WEFT_SEND, .peer = peer, .bytes = bytes};
    weft_fragment *copy = self->transport ? make_copy(self, send, data) : NULL;

    if (copy)
        weft_fragments_post(self, copy);
}

void weft_fragments_next_collective(weft_fragments *self)
{
    self->collective_id++;
    WEFT_FOR_EACH (fragment_copy, copy, &self->copies) {
        weft_fragment *fragment = &copy->fragment;
        if (fragment->direction == WEFT_RECV && is_stale(self, &fragment->header)) {
            weft_list_remove(&self->peers[fragment->peer].unexpected, &fragment->link);
            free_copy(fragment);
        }
    }
}

/* ---- Progress */

static void submit(weft_fragments *self, weft_fragment *fragment)
{
    weft_transport *transport = self->transport;

    if (fragment->rndv_desc && fragment->data) {
        transport->ops->recv_data(transport, fragment->peer, fragment->rndv_desc, fragment->data,
                                  fragment->bytes, &fragment->completion);
    } else if (fragment->rndv_desc) {
        transport->ops->release_data(transport, fragment->peer, fragment->rndv_desc);
        complete(&fragment->completion, true);
    } else {
        const bool is_rndv = fragment->is_synchronous || fragment->bytes > self->eager_bytes;
        transport->ops->send(transport, fragment->peer, &fragment->header, fragment->data,
                             fragment->bytes, is_rndv, &fragment->completion);
        atomic_fetch_add_explicit(&self->messages, 1, memory_order_relaxed);
        atomic_fetch_add_explicit(&self->bytes, sizeof fragment->header + fragment->bytes,
                                  memory_order_relaxed);
    }
}

/* Submits what can go, and only then connects for the rest. An endpoint that connected in between
 * would let a later fragment overtake. A failure to connect shows as the endpoint's error. */
static bool submit_queued(weft_fragments *self)
{
    weft_remote_monitor *remote = self->monitor->remote;
    weft_transport *transport = self->transport;
    bool moved = false;

    WEFT_FOR_EACH (weft_fragment, fragment, &self->send_queue) {
        const bool is_gone = weft_remote_monitor_exit_reason(remote, fragment->peer) != NULL;
        if (!is_gone && !transport->ops->is_connected(transport, fragment->peer))
            continue;
        weft_list_remove(&self->send_queue, &fragment->link);
        if (is_gone)
            complete(&fragment->completion, false);
        else
            submit(self, fragment);
        moved = true;
    }
    WEFT_FOR_EACH (weft_fragment, fragment, &self->send_queue) {
        const void *address = weft_remote_monitor_address(remote, fragment->peer);
        if (address)
            transport->ops->connect(transport, fragment->peer, address);
    }
    return moved;
}

static bool run_queues(weft_fragments *self)
{
    bool moved = false;

    do {
        for (weft_link *link; (link = weft_list_pop(&self->completed));) {
            weft_fragment *fragment = WEFT_ITEM(weft_fragment, link);
            fragment->state = fragment->succeeded ? WEFT_DELIVERED : WEFT_FAILED;
            if (fragment->on_done)
                fragment->on_done(fragment);
            moved = self->has_completed = true;
        }
    } while (self->send_queue.first && submit_queued(self));
    return moved;
}

WEFT_SLOW_PATH bool weft_fragments_progress(weft_fragments *self, bool polls)
{
    /* Polling costs a system call, which the caller may no longer need. */
    const bool has_completed = run_queues(self);
    if (has_completed || !polls)
        return has_completed;
    const bool moved = self->transport->ops->progress(self->transport);
    self->has_completed |= moved && self->is_flushing; /* a flush completes no fragment */
    return run_queues(self) || moved;
}

/* ---- Peers */

static bool is_quiet(const weft_fragments *self, int rank, uint64_t event_at)
{
    return event_at != WEFT_NEVER &&
           weft_now() >=
               weft_after(weft_max(event_at, self->peers[rank].last_arrival_at), WEFT_GRACE_MS);
}

bool weft_fragments_is_closing(const weft_fragments *self, int rank)
{
    return self->transport &&
           is_quiet(self, rank, weft_remote_monitor_closing_since(self->monitor->remote, rank));
}

bool weft_fragments_is_lost(weft_fragments *self, int rank, weft_text *exit_reason)
{
    weft_remote_monitor *remote = self->monitor->remote;
    const uint64_t now = weft_now(), gone_since = weft_remote_monitor_gone_since(remote, rank);

    if (!self->transport)
        return false;
    if (gone_since != WEFT_NEVER) {
        weft_text_add(exit_reason, "%s", weft_remote_monitor_exit_reason(remote, rank));
        return is_quiet(self, rank, gone_since);
    }
    const char *error = self->transport->ops->error(self->transport, rank);
    if (!error)
        return false;
    if (self->peers[rank].error_since == 0)
        self->peers[rank].error_since = now;
    weft_text_add(exit_reason, "cannot be reached (%s: %s)", self->transport->ops->name, error);
    return now >= weft_after(self->peers[rank].error_since, ERROR_GRACE_MS);
}

int weft_fragments_find_unflushed(weft_fragments *self)
{
    weft_transport *transport = self->transport;

    if (!transport)
        return -1;
    if (self->send_queue.first) /* a flush covers only what the transport has been given */
        return WEFT_ITEM(weft_fragment, self->send_queue.first)->peer;
    if (!self->is_flushing)
        transport->ops->flush(transport);
    self->is_flushing = true;
    for (int peer = 0; peer < self->monitor->names.size; peer++)
        if (!transport->ops->is_flushed(transport, peer) &&
            !weft_remote_monitor_exit_reason(self->monitor->remote, peer))
            return peer;
    return -1;
}

weft_status weft_fragments_open(weft_fragments *self, weft_transport_context *context,
                                uint64_t token)
{
    const weft_rank_names *names = &self->monitor->names;

    if (!(self->peers = weft_calloc((size_t)names->size * sizeof *self->peers, "a group's links")))
        return WEFT_ERR_RESOURCE;
    WEFT_TRY(weft_network->open(
        &(weft_transport_setup){context, names->rank, names->size, token, on_arrival, self},
        &self->transport));
    self->eager_bytes = self->transport->eager_bytes;
    return WEFT_OK;
}

void weft_fragments_close(weft_fragments *self)
{
    weft_transport *transport = self->transport;

    self->transport = NULL;
    if (transport)
        transport->ops->close(transport);
    for (weft_link *link; (link = weft_list_pop(&self->copies));)
        free(WEFT_ITEM(fragment_copy, link));
    free(self->peers);
    self->peers = NULL;
    self->send_queue = self->completed = (weft_list){NULL, NULL};
}

#include "p2p/fragment.h"

#include "backend/shm.h"
#include "base/wait.h"
#include "call/diagnostics.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(sizeof(weft_fragment_header) == WEFT_TRANSPORT_HEADER_BYTES,
               "a label is a message's head");

typedef struct weft_shelf {
    weft_fragment_list posted; /* receives without a parcel */
    weft_fragment_list early;  /* copies of parcels without a receive */
} weft_shelf;

typedef struct weft_copy {
    weft_fragment fragment;
    struct weft_copy *next, **link;
    char bytes[];
} weft_copy;

typedef struct weft_local {
    weft_batch batch;
    weft_transfer transfer;
    weft_fragment *fragment;
    struct weft_local *next;
} weft_local;

static void append(weft_fragment_list *list, weft_fragment *fragment)
{
    fragment->next = NULL;
    *(list->first ? &list->last->next : &list->first) = fragment;
    list->last = fragment;
}

/* Empties the list, and returns its chain. */
static weft_fragment *take_all(weft_fragment_list *list)
{
    weft_fragment *first = list->first;

    list->first = NULL;
    return first;
}

static weft_fragment *take_match(weft_fragment_list *list, const weft_fragment_header *label)
{
    weft_fragment *previous = NULL, *each = list->first;

    for (; each; previous = each, each = each->next)
        if (each->label.kind == label->kind && each->label.stream == label->stream &&
            each->label.part == label->part)
            break;
    if (!each)
        return NULL;
    *(previous ? &previous->next : &list->first) = each->next;
    if (list->last == each)
        list->last = previous;
    return each;
}

void weft_depot_fail(weft_depot *depot, weft_status status)
{
    weft_remote_monitor_break(depot->monitor,
                              weft_fail(status, "%s %s",
                                        weft_rank_name(depot->job_ranks, depot->rank).chars,
                                        weft_last_error()));
}

static void end(weft_completion *completion, bool well)
{
    weft_fragment *fragment = (weft_fragment *)completion;

    fragment->went_well = well;
    append(&fragment->depot->ended, fragment);
}

static void adopt(weft_depot *depot, weft_fragment *fragment)
{
    fragment->completion.on_done = end;
    fragment->depot = depot;
    fragment->state = WEFT_IN_FLIGHT;
    fragment->claim = NULL;
}

/* ---- The depot's own parcels */

static void free_copy(weft_fragment *fragment)
{
    weft_copy *copy = (weft_copy *)fragment;

    *copy->link = copy->next;
    if (copy->next)
        copy->next->link = copy->link;
    free(copy);
}

static weft_fragment *make_copy(weft_depot *depot, int peer, weft_fragment_header label,
                                const void *data, size_t bytes)
{
    weft_copy *copy = malloc(sizeof *copy + bytes);

    if (!copy) {
        weft_depot_fail(
            depot, weft_fail(WEFT_ERR_RESOURCE, "cannot allocate %zu bytes for a message", bytes));
        return NULL;
    }
    *copy = (weft_copy){
        {.label = label, .peer = peer, .data = copy->bytes, .bytes = bytes, .on_end = free_copy},
        depot->copies,
        &depot->copies};
    if (copy->next)
        copy->next->link = &copy->next;
    depot->copies = copy;
    if (bytes > 0)
        memcpy(copy->bytes, data, bytes);
    adopt(depot, &copy->fragment);
    return &copy->fragment;
}

void weft_depot_send_copy(weft_depot *depot, int peer, weft_fragment_header label, const void *data,
                          size_t bytes)
{
    weft_fragment *copy = make_copy(depot, peer, label, data, bytes);

    if (copy)
        weft_depot_send(depot, copy);
}

/* ---- Within a host */

static bool is_local(const weft_depot *depot, int peer)
{
    return depot->topology->host_of[peer] == depot->topology->host_of[depot->rank];
}

/* On the thread that advanced the host's group, with its lock held. */
static void on_local_done(weft_batch *batch)
{
    weft_local *local = (weft_local *)batch;
    weft_depot *depot = local->fragment->depot;

    local->next = atomic_load(&depot->local_ended);
    while (!atomic_compare_exchange_weak(&depot->local_ended, &local->next, local))
        continue;
    depot->on_work(depot->context);
}

/* Shared memory matches in order for each tag, and both ends post a stream's parts in order. */
static void post_locally(weft_depot *depot, weft_fragment *fragment, weft_p2p_kind kind)
{
    weft_local *local = weft_calloc(sizeof *local, "a transfer");
    const bool of_turn = fragment->label.kind == WEFT_FRAGMENT_COLLECTIVE;

    if (!local) {
        weft_depot_fail(depot, WEFT_ERR_RESOURCE);
        return;
    }
    local->fragment = fragment;
    local->transfer.op = (weft_p2p_op){kind,
                                       {fragment->data, fragment->bytes, WEFT_BYTES, NULL},
                                       depot->topology->local_rank[fragment->peer],
                                       of_turn ? -1 : (int)(fragment->label.stream & INT32_MAX)};
    local->batch = (weft_batch){.kind = fragment->call_kind,
                                .channel = WEFT_CHANNEL_PRIVATE,
                                .transfers = &local->transfer,
                                .count = 1,
                                .timeout_ms = UINT64_MAX,
                                .refusal = fragment->data ? NULL : "dropped",
                                .on_done = on_local_done};
    depot->local_count++;
    weft_backend_shm.post(depot->shm, &local->batch);
}

static void collect_local(weft_depot *depot)
{
    if (!atomic_load_explicit(&depot->local_ended, memory_order_relaxed))
        return;
    for (weft_local *local = atomic_exchange(&depot->local_ended, NULL), *next; local;
         local = next) {
        next = local->next;
        if (weft_error_raise(&local->batch.error) != WEFT_OK && depot->transport)
            weft_remote_monitor_break(depot->monitor, local->batch.error.status);
        end(&local->fragment->completion, local->batch.error.status == WEFT_OK);
        depot->local_count--;
        free(local);
    }
}

/* ---- Between hosts */

/* Gives a receive its parcel, which has either `data` or a `claim`. */
static void fill(weft_depot *depot, weft_fragment *receive, const void *data, void *claim,
                 size_t bytes)
{
    if (bytes > receive->bytes) {
        weft_depot_fail(depot,
                        weft_fail(WEFT_ERR_SYSTEM, "got %zu bytes from rank %d instead of %zu",
                                  bytes, receive->peer, receive->bytes));
        return;
    }
    receive->bytes = bytes;
    receive->claim = claim;
    if (claim) {
        append(&depot->outbox, receive);
        return;
    }
    if (receive->data && data)
        memcpy(receive->data, data, bytes);
    end(&receive->completion, true);
}

static bool is_stale(const weft_depot *depot, const weft_fragment_header *label)
{
    return label->kind == WEFT_FRAGMENT_COLLECTIVE && label->stream < depot->turn;
}

static void on_arrival(void *context, const void *head, void *data, size_t bytes, bool offered)
{
    weft_depot *depot = context;
    weft_fragment_header label;

    memcpy(&label, head, sizeof label);
    /* Only a refused turn leaves parcels over, and those are never offered. */
    if (!depot->transport || label.sender < 0 || label.sender >= depot->topology->size ||
        is_stale(depot, &label))
        return;
    depot->heard_at[label.sender] = weft_now();
    if (label.kind > WEFT_LABEL_PIECE) {
        depot->on_letter(depot->context, &label, data, offered ? 0 : bytes);
        depot->has_ended = true;
        return;
    }
    weft_shelf *shelf = &depot->shelves[label.sender];
    weft_fragment *fragment = take_match(&shelf->posted, &label);
    if (fragment) {
        fill(depot, fragment, data, offered ? data : NULL, bytes);
    } else if ((fragment = make_copy(depot, label.sender, label, data, offered ? 0 : bytes))) {
        fragment->bytes = bytes;
        fragment->claim = offered ? data : NULL;
        append(&shelf->early, fragment);
    }
}

/* ---- Both ways */

void weft_depot_receive(weft_depot *depot, weft_fragment *fragment)
{
    adopt(depot, fragment);
    if (!depot->transport)
        return;
    if (is_local(depot, fragment->peer)) {
        post_locally(depot, fragment, WEFT_RECV);
        return;
    }
    weft_shelf *shelf = &depot->shelves[fragment->peer];
    weft_fragment *early = take_match(&shelf->early, &fragment->label);
    if (early) {
        fill(depot, fragment, early->data, early->claim, early->bytes);
        free_copy(early);
    } else {
        append(&shelf->posted, fragment);
    }
}

void weft_depot_send(weft_depot *depot, weft_fragment *fragment)
{
    adopt(depot, fragment);
    fragment->label.sender = (int16_t)depot->rank;
    if (depot->transport && fragment->label.kind <= WEFT_LABEL_PIECE &&
        is_local(depot, fragment->peer))
        post_locally(depot, fragment, WEFT_SEND);
    else if (depot->transport)
        append(&depot->outbox, fragment);
}

void weft_depot_begin_turn(weft_depot *depot, uint64_t turn)
{
    depot->turn = turn;
    for (weft_copy *copy = depot->copies, *next; copy; copy = next) {
        weft_fragment *fragment = &copy->fragment;
        next = copy->next;
        if (fragment->label.sender == depot->rank || !is_stale(depot, &fragment->label))
            continue;
        take_match(&depot->shelves[fragment->peer].early, &fragment->label);
        free_copy(fragment);
    }
}

/* ---- Advancing */

static void count_up(_Atomic uint64_t *counter, uint64_t amount)
{
    atomic_fetch_add_explicit(counter, amount, memory_order_relaxed);
}

static void put_on_wire(weft_depot *depot, weft_fragment *fragment)
{
    if (fragment->claim && fragment->data) {
        weft_network->recv_data(depot->transport, fragment->peer, fragment->claim, fragment->data,
                                fragment->bytes, &fragment->completion);
    } else if (fragment->claim) {
        weft_network->release_data(depot->transport, fragment->peer, fragment->claim);
        end(&fragment->completion, true);
    } else {
        /* A piece waits for its receive whatever its size, which bounds the receiver's heap. */
        weft_network->send(depot->transport, fragment->peer, &fragment->label, fragment->data,
                           fragment->bytes,
                           fragment->label.kind == WEFT_LABEL_PIECE ||
                               fragment->bytes > WEFT_TRANSPORT_EAGER_BYTES,
                           &fragment->completion);
        if (!is_local(depot, fragment->peer)) {
            count_up(&depot->messages, 1);
            count_up(&depot->bytes, sizeof fragment->label + fragment->bytes);
        }
    }
}

/* Connects on first use. A failure shows as the link's fault. */
static bool connect_to(weft_depot *depot, int peer)
{
    if (weft_network->is_connected(depot->transport, peer))
        return true;
    const void *address = weft_remote_monitor_address(depot->monitor, peer);
    if (address)
        weft_network->connect(depot->transport, peer, address);
    return false;
}

static bool dispatch(weft_depot *depot)
{
    bool moved = false;

    for (weft_fragment *fragment = take_all(&depot->outbox), *next; fragment; fragment = next) {
        next = fragment->next;
        if (fragment->peer == depot->rank) {
            depot->on_letter(depot->context, &fragment->label, fragment->data, fragment->bytes);
            end(&fragment->completion, true);
        } else if (weft_remote_monitor_exit_reason(depot->monitor, fragment->peer)) {
            end(&fragment->completion, false);
        } else if (connect_to(depot, fragment->peer)) {
            put_on_wire(depot, fragment);
        } else {
            append(&depot->outbox, fragment);
            continue;
        }
        moved = true;
    }
    return moved;
}

static bool settle(weft_depot *depot)
{
    bool moved = false;

    do {
        collect_local(depot);
        for (weft_fragment *fragment = take_all(&depot->ended), *next; fragment; fragment = next) {
            next = fragment->next;
            fragment->state = fragment->went_well ? WEFT_DELIVERED : WEFT_FAILED;
            if (fragment->on_end)
                fragment->on_end(fragment);
            moved = depot->has_ended = true;
        }
    } while (depot->ended.first || (depot->outbox.first && dispatch(depot)));
    return moved;
}

bool weft_depot_advance(weft_depot *depot)
{
    if (!depot->transport)
        return false;
    /* Progress costs a system call, which the caller may no longer need. */
    if (settle(depot))
        return true;
    const bool moved = weft_network->progress(depot->transport);
    return settle(depot) || moved;
}

weft_status weft_depot_open(weft_depot *depot, weft_transport_context *context, uint64_t token)
{
    const int size = depot->topology->size;

    depot->shelves = weft_calloc((size_t)size * sizeof *depot->shelves, "a group's links");
    if (!depot->shelves)
        return WEFT_ERR_RESOURCE;
    return weft_network->open(
        &(weft_transport_setup){context, depot->rank, size, token, on_arrival, depot},
        &depot->transport);
}

void weft_depot_shut(weft_depot *depot)
{
    weft_transport *transport = depot->transport;

    depot->transport = NULL;
    if (transport)
        weft_network->close(transport);
    for (; depot->local_count > 0; sched_yield())
        collect_local(depot);
    for (weft_copy *copy = depot->copies, *next; copy; copy = next) {
        next = copy->next;
        free(copy);
    }
    free(depot->shelves);
    depot->copies = NULL;
    depot->shelves = NULL;
}

#include "p2p/fragment.h"

#include "backend/shm.h"
#include "base/wait.h"
#include "call/diagnostics.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(sizeof(weft_label) == WEFT_WIRE_HEAD_BYTES, "a label is a message's head");

typedef struct weft_shelf {
    weft_parcel_list posted; /* receives without a parcel */
    weft_parcel_list early;  /* copies of parcels without a receive */
} weft_shelf;

typedef struct weft_copy {
    weft_parcel parcel;
    struct weft_copy *next, **link;
    char bytes[];
} weft_copy;

typedef struct weft_local {
    weft_batch batch;
    weft_transfer transfer;
    weft_parcel *parcel;
    struct weft_local *next;
} weft_local;

static void append(weft_parcel_list *list, weft_parcel *parcel)
{
    parcel->next = NULL;
    *(list->first ? &list->last->next : &list->first) = parcel;
    list->last = parcel;
}

/* Empties the list, and returns its chain. */
static weft_parcel *take_all(weft_parcel_list *list)
{
    weft_parcel *first = list->first;

    list->first = NULL;
    return first;
}

static weft_parcel *take_match(weft_parcel_list *list, const weft_label *label)
{
    weft_parcel *previous = NULL, *each = list->first;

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
    weft_sentinel_break(depot->sentinel,
                        weft_fail(status, "%s %s",
                                  weft_rank_name(depot->job_ranks, depot->rank).chars,
                                  weft_last_error()));
}

static void end(weft_errand *errand, bool well)
{
    weft_parcel *parcel = (weft_parcel *)errand;

    parcel->went_well = well;
    append(&parcel->depot->ended, parcel);
}

static void adopt(weft_depot *depot, weft_parcel *parcel)
{
    parcel->errand.end = end;
    parcel->depot = depot;
    parcel->state = WEFT_UNDER_WAY;
    parcel->claim = NULL;
}

/* ---- The depot's own parcels */

static void free_copy(weft_parcel *parcel)
{
    weft_copy *copy = (weft_copy *)parcel;

    *copy->link = copy->next;
    if (copy->next)
        copy->next->link = copy->link;
    free(copy);
}

static weft_parcel *make_copy(weft_depot *depot, int peer, weft_label label, const void *data,
                              size_t bytes)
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
    adopt(depot, &copy->parcel);
    return &copy->parcel;
}

void weft_depot_send_copy(weft_depot *depot, int peer, weft_label label, const void *data,
                          size_t bytes)
{
    weft_parcel *copy = make_copy(depot, peer, label, data, bytes);

    if (copy)
        weft_depot_send(depot, copy);
}

/* ---- Within a host */

static bool is_local(const weft_depot *depot, int peer)
{
    return depot->map->host_of[peer] == depot->map->host_of[depot->rank];
}

/* On the thread that advanced the host's group, with its lock held. */
static void on_local_done(weft_batch *batch)
{
    weft_local *local = (weft_local *)batch;
    weft_depot *depot = local->parcel->depot;

    local->next = atomic_load(&depot->local_ended);
    while (!atomic_compare_exchange_weak(&depot->local_ended, &local->next, local))
        continue;
    depot->on_work(depot->context);
}

/* Shared memory matches in order for each tag, and both ends post a stream's parts in order. */
static void post_locally(weft_depot *depot, weft_parcel *parcel, weft_p2p_kind kind)
{
    weft_local *local = weft_calloc(sizeof *local, "a transfer");
    const bool of_turn = parcel->label.kind == WEFT_LABEL_TURN;

    if (!local) {
        weft_depot_fail(depot, WEFT_ERR_RESOURCE);
        return;
    }
    local->parcel = parcel;
    local->transfer.op = (weft_p2p_op){kind,
                                       {parcel->data, parcel->bytes, WEFT_BYTES, NULL},
                                       depot->map->index_of[parcel->peer],
                                       of_turn ? -1 : (int)(parcel->label.stream & INT32_MAX)};
    local->batch = (weft_batch){.kind = parcel->call_kind,
                                .channel = WEFT_CHANNEL_PRIVATE,
                                .transfers = &local->transfer,
                                .count = 1,
                                .timeout_ms = UINT64_MAX,
                                .refusal = parcel->data ? NULL : "dropped",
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
        if (weft_error_raise(&local->batch.error) != WEFT_OK && depot->wire)
            weft_sentinel_break(depot->sentinel, local->batch.error.status);
        end(&local->parcel->errand, local->batch.error.status == WEFT_OK);
        depot->local_count--;
        free(local);
    }
}

/* ---- Between hosts */

/* Gives a receive its parcel, which has either `data` or a `claim`. */
static void fill(weft_depot *depot, weft_parcel *receive, const void *data, void *claim,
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
    end(&receive->errand, true);
}

static bool is_stale(const weft_depot *depot, const weft_label *label)
{
    return label->kind == WEFT_LABEL_TURN && label->stream < depot->turn;
}

static void on_arrival(void *context, const void *head, void *data, size_t bytes, bool offered)
{
    weft_depot *depot = context;
    weft_label label;

    memcpy(&label, head, sizeof label);
    /* Only a refused turn leaves parcels over, and those are never offered. */
    if (!depot->wire || label.sender < 0 || label.sender >= depot->map->size ||
        is_stale(depot, &label))
        return;
    depot->heard_at[label.sender] = weft_now();
    if (label.kind > WEFT_LABEL_PIECE) {
        depot->on_letter(depot->context, &label, data, offered ? 0 : bytes);
        depot->has_ended = true;
        return;
    }
    weft_shelf *shelf = &depot->shelves[label.sender];
    weft_parcel *parcel = take_match(&shelf->posted, &label);
    if (parcel) {
        fill(depot, parcel, data, offered ? data : NULL, bytes);
    } else if ((parcel = make_copy(depot, label.sender, label, data, offered ? 0 : bytes))) {
        parcel->bytes = bytes;
        parcel->claim = offered ? data : NULL;
        append(&shelf->early, parcel);
    }
}

/* ---- Both ways */

void weft_depot_receive(weft_depot *depot, weft_parcel *parcel)
{
    adopt(depot, parcel);
    if (!depot->wire)
        return;
    if (is_local(depot, parcel->peer)) {
        post_locally(depot, parcel, WEFT_RECV);
        return;
    }
    weft_shelf *shelf = &depot->shelves[parcel->peer];
    weft_parcel *early = take_match(&shelf->early, &parcel->label);
    if (early) {
        fill(depot, parcel, early->data, early->claim, early->bytes);
        free_copy(early);
    } else {
        append(&shelf->posted, parcel);
    }
}

void weft_depot_send(weft_depot *depot, weft_parcel *parcel)
{
    adopt(depot, parcel);
    parcel->label.sender = (int16_t)depot->rank;
    if (depot->wire && parcel->label.kind <= WEFT_LABEL_PIECE && is_local(depot, parcel->peer))
        post_locally(depot, parcel, WEFT_SEND);
    else if (depot->wire)
        append(&depot->outbox, parcel);
}

void weft_depot_begin_turn(weft_depot *depot, uint64_t turn)
{
    depot->turn = turn;
    for (weft_copy *copy = depot->copies, *next; copy; copy = next) {
        weft_parcel *parcel = &copy->parcel;
        next = copy->next;
        if (parcel->label.sender == depot->rank || !is_stale(depot, &parcel->label))
            continue;
        take_match(&depot->shelves[parcel->peer].early, &parcel->label);
        free_copy(parcel);
    }
}

/* ---- Advancing */

static void count_up(_Atomic uint64_t *counter, uint64_t amount)
{
    atomic_fetch_add_explicit(counter, amount, memory_order_relaxed);
}

static void put_on_wire(weft_depot *depot, weft_parcel *parcel)
{
    if (parcel->claim && parcel->data) {
        weft_wire_fetch(depot->wire, parcel->peer, parcel->claim, parcel->data, parcel->bytes,
                        &parcel->errand);
    } else if (parcel->claim) {
        weft_wire_drop(depot->wire, parcel->peer, parcel->claim);
        end(&parcel->errand, true);
    } else {
        /* A piece waits for its receive whatever its size, which bounds the receiver's heap. */
        weft_wire_send(depot->wire, parcel->peer, &parcel->label, parcel->data, parcel->bytes,
                       parcel->label.kind == WEFT_LABEL_PIECE ||
                           parcel->bytes > WEFT_WIRE_EAGER_BYTES,
                       &parcel->errand);
        if (!is_local(depot, parcel->peer)) {
            count_up(&depot->messages, 1);
            count_up(&depot->bytes, sizeof parcel->label + parcel->bytes);
        }
    }
}

/* Connects on first use. A failure shows as the link's fault. */
static bool connect_to(weft_depot *depot, int peer)
{
    if (weft_wire_is_connected(depot->wire, peer))
        return true;
    const void *address = weft_sentinel_address(depot->sentinel, peer);
    if (address)
        weft_wire_connect(depot->wire, peer, address);
    return false;
}

static bool dispatch(weft_depot *depot)
{
    bool moved = false;

    for (weft_parcel *parcel = take_all(&depot->outbox), *next; parcel; parcel = next) {
        next = parcel->next;
        if (parcel->peer == depot->rank) {
            depot->on_letter(depot->context, &parcel->label, parcel->data, parcel->bytes);
            end(&parcel->errand, true);
        } else if (weft_sentinel_fate(depot->sentinel, parcel->peer)) {
            end(&parcel->errand, false);
        } else if (connect_to(depot, parcel->peer)) {
            put_on_wire(depot, parcel);
        } else {
            append(&depot->outbox, parcel);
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
        for (weft_parcel *parcel = take_all(&depot->ended), *next; parcel; parcel = next) {
            next = parcel->next;
            parcel->state = parcel->went_well ? WEFT_DELIVERED : WEFT_FAILED;
            if (parcel->on_end)
                parcel->on_end(parcel);
            moved = depot->has_ended = true;
        }
    } while (depot->ended.first || (depot->outbox.first && dispatch(depot)));
    return moved;
}

bool weft_depot_advance(weft_depot *depot)
{
    if (!depot->wire)
        return false;
    /* Progress costs a system call, which the caller may no longer need. */
    if (settle(depot))
        return true;
    const bool moved = weft_wire_progress(depot->wire);
    return settle(depot) || moved;
}

weft_status weft_depot_open(weft_depot *depot, const weft_interface *interface, uint64_t token)
{
    const int size = depot->map->size;

    depot->shelves = weft_calloc((size_t)size * sizeof *depot->shelves, "a group's links");
    if (!depot->shelves)
        return WEFT_ERR_RESOURCE;
    return weft_wire_open(interface, depot->rank, size, token, on_arrival, depot, &depot->wire);
}

void weft_depot_shut(weft_depot *depot)
{
    weft_wire *wire = depot->wire;

    depot->wire = NULL;
    if (wire)
        weft_wire_close(wire);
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

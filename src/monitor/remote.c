#include "monitor/remote.h"

#include "base/wait.h"
#include "call/diagnostics.h"
#include "transport/transport.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    FIRST_LINKS_MS = 3000,
    FIRST_ANSWER_MS = 500,
    SILENCE_MS = 500, /* after which a rank that leaves a query open counts as silent */
    STATUS_LIFE_MS = 1000,
};

#define VANISHED "died, exited or destroyed its group"

typedef struct status_payload {
    weft_rank_status report;
    weft_chain chain; /* as far as it is in use */
} status_payload;

_Static_assert(sizeof(status_payload) <= WEFT_TRANSPORT_ADDRESS_BYTES, "a message holds it");

/* All zeros until this rank needs it, so that a large group touches few. */
typedef struct member {
    bool is_wanted; /* to be linked whenever its connection is up */
    /* Whether HELLO went to it and came from it on the present connection, and ever came. */
    atomic_bool is_linked, is_answering, has_answered;
    _Atomic(void *) address; /* NULL too if the rank has no transport */
    _Atomic(const char *) exit_reason;
    _Atomic uint64_t gone_since, closing_since; /* or 0 */

    uint64_t queried_at, reported_for; /* of the open query, or 0; and of the answered query */
    uint64_t silent_since;             /* when a report was first wanted in vain, or 0 */
    uint64_t answered_at;
    weft_rank_status report;
    void *chain; /* from the last STATUS */
    size_t chain_bytes;
    char *failure; /* from the last FAILURE, or NULL */
} member;

struct weft_remote_monitor {
    weft_remote_monitor_setup setup;
    weft_router_group entry;
    atomic_bool broken;
    atomic_int first_dead;
    _Atomic uint64_t last_call, sequence;
    weft_eventcount hellos; /* for start-up */
    weft_node node;
    weft_chain_slot slot;
    weft_error cause; /* written once, before `broken` */
    int *peers;       /* by rank: the member's number in the router */
    int *ranks;       /* by peer: one more than its rank, or 0 */
    member members[];
};

/* ---- Messages, in and out. These functions need the router's lock. */

enum { ALL_LINKED = -1 };

static void send_to(weft_remote_monitor *self, int rank, weft_monitor_msg_kind kind, uint64_t value,
                    const void *payload, size_t bytes)
{
    weft_monitor_msg msg = {kind, (uint32_t)bytes, .value = value};
    const int end = rank == ALL_LINKED ? self->setup.size : rank + 1;

    for (int to = rank == ALL_LINKED ? 0 : rank; to < end; to++) {
        msg.group = self->setup.infos[to].group_id;
        if (self->members[to].is_linked)
            weft_router_send(self->setup.router, self->peers[to], msg, payload);
    }
}

/* Says whether another group of this rank's has failed. */
static void send_failure(weft_remote_monitor *self, int rank)
{
    weft_text failure;

    weft_slot_read_failure(&self->slot, self->last_call, failure.chars);
    send_to(self, rank, WEFT_MSG_FAILURE, 0, failure.chars, strlen(failure.chars));
}

static void store_failure(member *other, const char *text, size_t bytes)
{
    free(other->failure);
    other->failure = bytes > 0 ? strndup(text, bytes) : NULL;
}

static void send_status(weft_remote_monitor *self, int rank)
{
    status_payload own;

    own.report = (weft_rank_status){self->last_call, self->sequence};
    weft_slot_read_chain(&self->slot, self->setup.job_ranks[self->setup.rank], own.report.last_call,
                         &own.chain);
    send_to(self, rank, WEFT_MSG_STATUS, 0, &own,
            offsetof(status_payload, chain) + weft_chain_bytes(&own.chain));
}

static void *duplicate(const void *data, size_t bytes)
{
    void *copy = bytes > 0 ? malloc(bytes) : NULL;
    return copy ? memcpy(copy, data, bytes) : NULL;
}

static void store_status(member *other, const char *payload, size_t bytes)
{
    const size_t offset = offsetof(status_payload, chain);

    memcpy(&other->report, payload, sizeof other->report);
    other->reported_for = other->queried_at;
    other->answered_at = weft_now();
    other->queried_at = other->silent_since = 0;
    free(other->chain);
    other->chain = duplicate(payload + offset, bytes - offset);
    other->chain_bytes = other->chain ? bytes - offset : 0;
}

static void set_exit_reason(weft_remote_monitor *self, int rank, const char *exit_reason)
{
    member *gone = &self->members[rank];

    if (rank == self->setup.rank || gone->exit_reason)
        return;
    gone->exit_reason = exit_reason;
    gone->gone_since = weft_now();
}

/* Only the first death spreads, because all ranks may exit without GOODBYE at the job's end. */
static void record_death(weft_remote_monitor *self, int rank)
{
    set_exit_reason(self, rank, WEFT_DIED);
    if (self->first_dead < 0 && rank != self->setup.rank) {
        const char *failure = self->members[rank].failure;
        self->first_dead = rank;
        send_to(self, ALL_LINKED, WEFT_MSG_DEATH, (uint64_t)rank, failure,
                failure ? strlen(failure) : 0);
    }
}

static void record_cause(weft_remote_monitor *self, const weft_error *cause)
{
    if (self->broken)
        return;
    self->cause = (weft_error){cause->status};
    strncpy(self->cause.message, cause->message, sizeof self->cause.message);
    self->cause.message[sizeof self->cause.message - 1] = '\0';
    /* The peers come first, because a caller that has the error may end the process. */
    send_to(self, ALL_LINKED, WEFT_MSG_BREAK, 0, &self->cause, sizeof self->cause);
    self->broken = true;
    const weft_error kept = weft_error_save(); /* this thread may be in a call of another group */
    self->setup.on_event(self->setup.context, &self->cause);
    weft_error_raise(&kept);
}

/* Sends HELLO and this rank's state, as soon as the member is connected. */
static void link_member(weft_remote_monitor *self, int rank)
{
    const member *own = &self->members[self->setup.rank];
    member *other = &self->members[rank];

    if (other->is_linked || other->exit_reason || other == own)
        return;
    other->is_wanted = true;
    if (!weft_router_connect(self->setup.router, self->peers[rank]))
        return;
    other->is_linked = true;
    send_to(self, rank, WEFT_MSG_HELLO, self->entry.id, own->address, self->setup.address_bytes);
    if (self->broken)
        send_to(self, rank, WEFT_MSG_BREAK, 0, &self->cause, sizeof self->cause);
    if (self->last_call & WEFT_FAILED_SINCE)
        send_failure(self, rank);
    if (own->closing_since != 0)
        send_to(self, rank, WEFT_MSG_CLOSING, 0, NULL, 0);
}

static int rank_of(const weft_remote_monitor *self, int peer)
{
    return self->ranks[peer] - 1;
}

static void on_message(void *context, int peer, const weft_monitor_msg *msg, const char *payload)
{
    weft_remote_monitor *self = context;
    const int rank = rank_of(self, peer);

    if (rank < 0)
        return;
    member *other = &self->members[rank];
    if (msg->kind == WEFT_MSG_HELLO) {
        if (!other->address)
            other->address = duplicate(payload, msg->bytes);
        other->silent_since = 0;
        other->is_answering = other->has_answered = true;
        link_member(self, rank);
        weft_eventcount_notify(&self->hellos);
        self->setup.on_event(self->setup.context, NULL);
    } else if (msg->kind == WEFT_MSG_GOODBYE || msg->kind == WEFT_MSG_NO_GROUP) {
        set_exit_reason(self, rank, other->has_answered ? WEFT_DESTROYED : VANISHED);
    } else if (msg->kind == WEFT_MSG_QUERY) {
        send_status(self, rank);
    } else if (msg->kind == WEFT_MSG_STATUS && msg->bytes > offsetof(status_payload, chain)) {
        store_status(other, payload, msg->bytes);
    } else if (msg->kind == WEFT_MSG_FAILURE) {
        store_failure(other, payload, msg->bytes);
    } else if (msg->kind == WEFT_MSG_CLOSING) {
        other->closing_since = weft_now();
    } else if (msg->kind == WEFT_MSG_DEATH && msg->value < (uint64_t)self->setup.size) {
        if (msg->bytes > 0)
            store_failure(&self->members[msg->value], payload, msg->bytes);
        record_death(self, (int)msg->value);
    } else if (msg->kind == WEFT_MSG_BREAK && msg->bytes == sizeof(weft_error)) {
        weft_error cause;
        record_cause(self, memcpy(&cause, payload, sizeof cause));
    }
}

static void on_peer(void *context, int peer, weft_peer_event event)
{
    weft_remote_monitor *self = context;
    const int rank = rank_of(self, peer);

    if (rank < 0 || !self->members[rank].is_wanted)
        return;
    member *other = &self->members[rank];
    if (event == WEFT_PEER_DISCONNECTED) {
        other->is_linked = other->is_answering = false;
        other->queried_at = 0;
    }
    if (event != WEFT_PEER_GONE)
        link_member(self, rank);
    else if (other->has_answered && !other->exit_reason) /* it sent no GOODBYE, so it died */
        record_death(self, rank);
    else
        set_exit_reason(self, rank, VANISHED);
}

/* ---- What is known of the other ranks */

static member *linked(weft_remote_monitor *self, int rank)
{
    member *other = &self->members[rank];

    if (!other->is_linked && !other->exit_reason && rank != self->setup.rank) {
        weft_router_lock(self->setup.router);
        link_member(self, rank);
        weft_router_unlock(self->setup.router);
    }
    return other;
}

const void *weft_remote_monitor_address(weft_remote_monitor *self, int rank)
{
    return linked(self, rank)->address;
}

static uint64_t or_never(uint64_t time)
{
    return time != 0 ? time : WEFT_NEVER;
}

uint64_t weft_remote_monitor_gone_since(weft_remote_monitor *self, int rank)
{
    return or_never(linked(self, rank)->gone_since);
}

uint64_t weft_remote_monitor_closing_since(weft_remote_monitor *self, int rank)
{
    return or_never(linked(self, rank)->closing_since);
}

const char *weft_remote_monitor_exit_reason(weft_remote_monitor *self, int rank)
{
    return linked(self, rank)->exit_reason;
}

typedef struct probe {
    weft_remote_monitor *monitor;
    int rank;
} probe;

/* A connection that has just ended is being opened again, which shows whether the rank is gone. */
static weft_poll poll_probe(void *context)
{
    const probe *self = context;
    weft_router *router = self->monitor->setup.router;
    const member *other = linked(self->monitor, self->rank);

    weft_router_progress(router);
    weft_router_lock(router);
    const bool is_known = other->exit_reason || (other->is_linked && other->is_answering) ||
                          !weft_router_has_connection(router, self->monitor->peers[self->rank]);
    weft_router_unlock(router);
    return is_known ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

const char *weft_remote_monitor_probe(weft_remote_monitor *self, int rank)
{
    const weft_error kept = weft_error_save();
    weft_wait(&(weft_waiter){.poll = poll_probe,
                             .context = &(probe){self, rank},
                             .timeout_ms = FIRST_ANSWER_MS,
                             .uninterruptible = true});
    weft_error_raise(&kept);
    return self->members[rank].exit_reason;
}

int weft_remote_monitor_first_dead(const weft_remote_monitor *self)
{
    return self->first_dead;
}

void weft_remote_monitor_progress(weft_remote_monitor *self)
{
    weft_router_progress(self->setup.router);
}

bool weft_remote_monitor_is_broken(const weft_remote_monitor *self)
{
    return atomic_load_explicit(&self->broken, memory_order_acquire);
}

weft_status weft_remote_monitor_check(weft_remote_monitor *self)
{
    if (!weft_remote_monitor_is_broken(self))
        return WEFT_OK;
    /* Publishing takes the router's lock, so it cannot happen when the cause arrives. */
    weft_node_publish_failure(&self->node, self->cause.message);
    return weft_error_raise(&self->cause);
}

weft_status weft_remote_monitor_break(weft_remote_monitor *self, weft_status status)
{
    weft_error cause = weft_error_capture(status);
    weft_remote_monitor_progress(self); /* another rank may have been first */
    weft_router_lock(self->setup.router);
    record_cause(self, &cause);
    weft_router_unlock(self->setup.router);
    return weft_remote_monitor_check(self);
}

static void announce_failure(void *state)
{
    weft_remote_monitor *self = state;

    weft_router_lock(self->setup.router);
    send_failure(self, ALL_LINKED);
    weft_router_unlock(self->setup.router);
}

void weft_remote_monitor_note_call(weft_remote_monitor *self, weft_call_kind kind,
                                   uint64_t sequence)
{
    const uint64_t previous = atomic_load_explicit(&self->last_call, memory_order_relaxed);

    atomic_store_explicit(&self->last_call, weft_last_call(kind, sequence), memory_order_relaxed);
    if (sequence != 0)
        atomic_store_explicit(&self->sequence, sequence, memory_order_relaxed);
    if (previous & WEFT_FAILED_SINCE)
        announce_failure(self);
}

bool weft_remote_monitor_query(weft_remote_monitor *self, int rank, uint64_t since,
                               weft_rank_status *report)
{
    member *other = linked(self, rank);
    const bool is_self = rank == self->setup.rank;

    weft_router_lock(self->setup.router);
    const bool fresh = is_self || other->reported_for >= since;
    *report = is_self ? (weft_rank_status){self->last_call, self->sequence} : other->report;
    if (!fresh && other->silent_since == 0)
        other->silent_since = weft_now();
    /* One query at a time, so that the send queue to a stopped rank does not grow. */
    if (!fresh && other->queried_at == 0 && other->is_linked && other->is_answering) {
        other->queried_at = weft_now();
        send_to(self, rank, WEFT_MSG_QUERY, 0, NULL, 0);
    }
    weft_router_unlock(self->setup.router);
    return fresh;
}

/* Gives the chain of the last STATUS, and queries the next. */
static void inspect(void *state, int rank, weft_chain *chain)
{
    weft_remote_monitor *self = state;
    const member *other = &self->members[rank];
    const int job_rank = self->setup.job_ranks[rank];
    const uint64_t now = weft_now();

    weft_remote_monitor_query(self, rank, now, &(weft_rank_status){0});
    weft_router_lock(self->setup.router);
    if (other->exit_reason) {
        weft_chain_start(chain, job_rank, WEFT_END_GONE);
        snprintf(chain->failure, sizeof chain->failure, "%s", other->failure ? other->failure : "");
    } else if (other->silent_since != 0 && now >= weft_after(other->silent_since, SILENCE_MS)) {
        weft_chain_start(chain, job_rank, WEFT_END_SILENT);
    } else if (now >= weft_after(other->answered_at, STATUS_LIFE_MS) ||
               !weft_chain_parse(chain, other->chain, other->chain_bytes)) {
        weft_chain_start(chain, job_rank, WEFT_END_UNKNOWN);
    }
    weft_router_unlock(self->setup.router);
}

weft_node *weft_remote_monitor_node(weft_remote_monitor *self)
{
    return &self->node;
}

/* ---- Starting and stopping */

static weft_status init_members(weft_remote_monitor *self, const weft_remote_monitor_setup *setup)
{
    self->peers = (int *)(self->members + setup->size);
    self->ranks = self->peers + setup->size;
    for (int rank = 0; rank < setup->size; rank++) {
        const int peer = setup->parent ? setup->parent->peers[setup->parent_ranks[rank]] : rank;
        self->peers[rank] = peer;
        self->ranks[peer] = rank + 1;
        if (!weft_router_is_at(setup->router, peer, &setup->infos[rank].address))
            return weft_fail(
                WEFT_ERR_MISMATCH,
                "%s does not share this rank's runtime: all members must set as_subgroup alike",
                weft_rank_name(setup->job_ranks, rank).chars);
    }
    void *address = weft_calloc(setup->address_bytes + 1, "a group");
    if (!address)
        return WEFT_ERR_RESOURCE;
    self->members[setup->rank].address = memcpy(address, setup->address, setup->address_bytes);
    return WEFT_OK;
}

static weft_poll poll_first_links(void *context)
{
    weft_remote_monitor *self = context;
    bool all = true;

    for (int distance = 1; distance < self->setup.size; distance *= 2) {
        const member *other = linked(self, (self->setup.rank + distance) % self->setup.size);
        all &= other->has_answered || other->exit_reason;
    }
    return all ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

weft_status weft_remote_monitor_start(const weft_remote_monitor_setup *setup, uint64_t timeout_ms,
                                      weft_remote_monitor **monitor)
{
    const size_t size = (size_t)setup->size, peers = (size_t)weft_router_size(setup->router);
    weft_remote_monitor *self =
        weft_calloc(sizeof *self + size * sizeof(member) + (size + peers) * sizeof(int), "a group");
    const weft_status status = self ? init_members(self, setup) : WEFT_ERR_RESOURCE;

    if (status != WEFT_OK) {
        free(self);
        return status;
    }
    self->setup = *setup;
    self->entry = (weft_router_group){.id = setup->infos[setup->rank].group_id,
                                      on_message,
                                      on_peer,
                                      self,
                                      setup->owner,
                                      setup->id};
    self->first_dead = -1;
    weft_router_lock(setup->router);
    weft_router_attach(setup->router, &self->entry);
    weft_router_unlock(setup->router);
    weft_node_add(&self->node, &(weft_node_setup){.owner = setup->owner,
                                                  .group = setup->id,
                                                  .rank = setup->rank,
                                                  .size = setup->size,
                                                  .job_ranks = setup->job_ranks,
                                                  .report = setup->report,
                                                  .machine_ranks = setup->machine_ranks,
                                                  .slot = &self->slot,
                                                  .last_call = &self->last_call,
                                                  .inspect = inspect,
                                                  .on_failure = announce_failure,
                                                  .state = self});
    *monitor = self;
    weft_wait(&(weft_waiter){.poll = poll_first_links,
                             .context = self,
                             .eventcount = &self->hellos,
                             .timeout_ms = weft_min(timeout_ms, FIRST_LINKS_MS),
                             .uninterruptible = true});
    return WEFT_OK;
}

void weft_remote_monitor_announce_closing(weft_remote_monitor *self)
{
    weft_router_lock(self->setup.router);
    self->members[self->setup.rank].closing_since = weft_now();
    send_to(self, ALL_LINKED, WEFT_MSG_CLOSING, 0, NULL, 0);
    weft_router_unlock(self->setup.router);
}

void weft_remote_monitor_stop(weft_remote_monitor *self)
{
    weft_node_remove(&self->node);
    weft_router_lock(self->setup.router);
    send_to(self, ALL_LINKED, WEFT_MSG_GOODBYE, 0, NULL, 0);
    weft_router_detach(self->setup.router, &self->entry);
    weft_router_unlock(self->setup.router);
    for (member *each = self->members; each < self->members + self->setup.size; each++) {
        free(each->address);
        free(each->chain);
        free(each->failure);
    }
    free(self);
}

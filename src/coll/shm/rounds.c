#include "coll/shm/rounds.h"

#include "base/arena.h"
#include "base/inlining.h"
#include "base/team.h"
#include "call/diagnostics.h"

#include <stdio.h>

static bool is_missing(const void *context, int rank)
{
    const weft_rounds *rounds = context;
    const uint64_t round = rounds->round - rounds->ahead;
    const weft_flag_line *line = weft_slots_flag_line(&rounds->slots, rank, round);

    return rank != rounds->rank && rank < rounds->size &&
           (int32_t)(atomic_load_explicit(&line->rounds[rank & 1], memory_order_acquire) -
                     (uint32_t)round) < 0;
}

bool weft_rounds_all_arrived(weft_rounds *rounds)
{
    while (rounds->arrived < rounds->size && !is_missing(rounds, rounds->arrived))
        rounds->arrived++;
    return rounds->arrived == rounds->size;
}

static weft_poll poll_round(void *context)
{
    weft_rounds *rounds = context;
    const bool over = weft_rounds_all_arrived(rounds) || weft_monitor_is_stopping(rounds->monitor);
    return over ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

static weft_text name_call(const weft_rounds *rounds)
{
    const weft_call *outer = rounds->monitor->call;
    return outer ? weft_name_hier_call(outer) : weft_name_call(rounds->call);
}

/* The flag is read again after the death is seen, so a rank may exit right after its last call. */
static weft_status watch_round(void *context)
{
    const weft_rounds *rounds = context;
    const bool scans = weft_local_monitor_takes_scan(&rounds->monitor->local);

    for (int rank = rounds->arrived; scans && rank < rounds->size; rank++) {
        if (is_missing(rounds, rank) &&
            (rounds->segment->control->members[rank].is_closing ||
             weft_local_monitor_is_gone(&rounds->monitor->local, rank)) &&
            is_missing(rounds, rank))
            return weft_monitor_lose_local(rounds->monitor, rank, name_call(rounds).chars);
    }
    weft_node_publish_wait(
        rounds->monitor->local.node, WEFT_IN_COLLECTIVE,
        weft_hop_of(rounds->monitor->call ? rounds->monitor->call : rounds->call), is_missing,
        rounds);
    return WEFT_OK;
}

static weft_status fail_round(weft_rounds *rounds, weft_status status)
{
    const weft_text call = name_call(rounds);

    if (status != WEFT_OK)
        return weft_monitor_give_up_local(rounds->monitor, status, call, rounds->call->timeout_ms,
                                          is_missing, rounds);
    /* The wait was stopped. Unless the group is broken, this rank is leaving it. */
    WEFT_TRY(weft_monitor_check(rounds->monitor));
    const weft_text self = weft_monitor_local_name(rounds->monitor, rounds->rank);
    weft_describe("%s destroyed its group during %s", self.chars, call.chars);
    weft_diagnose_self(rounds->monitor->local.node, WEFT_ERR_PEER_LOST);
    return weft_local_monitor_break(&rounds->monitor->local, WEFT_ERR_PEER_LOST);
}

WEFT_SLOW_PATH static weft_status await_stragglers(weft_rounds *rounds)
{
    weft_status status = weft_wait(&(weft_waiter){.poll = poll_round,
                                                  .watch = watch_round,
                                                  .context = rounds,
                                                  .eventcount = rounds->slots.eventcount,
                                                  .timeout_ms = rounds->call->timeout_ms,
                                                  .for_peer = true});
    if (status != WEFT_OK || !weft_rounds_all_arrived(rounds))
        status = fail_round(rounds, status);
    weft_node_end_wait(rounds->monitor->local.node, WEFT_IN_COLLECTIVE);
    return status;
}

static weft_status await_round(weft_rounds *rounds)
{
    return weft_rounds_all_arrived(rounds) ? WEFT_OK : await_stragglers(rounds);
}

static weft_inline_message *next_message(weft_rounds *rounds)
{
    return &rounds->messages[(rounds->round + 1) & 1];
}

/* `message` is optional. */
static void publish(weft_rounds *rounds, const weft_inline_message *message)
{
    weft_flag_line *line = weft_slots_flag_line(&rounds->slots, rounds->rank, ++rounds->round);

    if (message)
        line->message = *message;
    atomic_store_explicit(&line->rounds[rounds->rank & 1], (uint32_t)rounds->round,
                          memory_order_release);
    rounds->arrived = 0;
}

/* Only a rank that sees the round complete notifies. Sleepers cannot proceed sooner, and the
 * notification's fence would delay reading the other flags. */
static weft_status publish_and_wait(weft_rounds *rounds)
{
    publish(rounds, next_message(rounds));
    WEFT_TRY(await_round(rounds));
    weft_eventcount_notify(rounds->slots.eventcount);
    return WEFT_OK;
}

weft_status weft_rounds_begin(weft_rounds *rounds, const weft_call *call)
{
    rounds->call = call;
    rounds->compared = false;
    WEFT_TRY(weft_local_monitor_check(&rounds->monitor->local));
    weft_local_monitor_note_call(&rounds->monitor->local, call->kind, call->sequence);
    return rounds->arrived == rounds->size ? WEFT_OK : await_stragglers(rounds);
}

WEFT_SLOW_PATH void weft_rounds_refuse(weft_rounds *rounds, const char *refusal)
{
    snprintf(weft_rounds_outgoing(rounds, WEFT_MESSAGE_BYTES), WEFT_MESSAGE_BYTES, "%s", refusal);
    next_message(rounds)->header = (weft_header){.kind = WEFT_CALL_REFUSED};
    publish(rounds, next_message(rounds));
    weft_eventcount_notify(rounds->slots.eventcount);
}

/* The usual case, in few instructions. The digests of all_to_all_v must cancel instead. */
static bool all_headers_are(const weft_rounds *rounds, const weft_header *header)
{
    for (int rank = 0; rank < rounds->size; rank++)
        if (rank != rounds->rank &&
            memcmp(&weft_rounds_message(rounds, rank)->header, header, sizeof *header) != 0)
            return false;
    return header->kind != WEFT_CALL_ALL_TO_ALL_V;
}

WEFT_SLOW_PATH static weft_status compare_headers(weft_rounds *rounds)
{
    for (int rank = 0; rank < rounds->size; rank++) {
        rounds->headers[rank] = weft_rounds_message(rounds, rank)->header;
        if (rounds->headers[rank].kind == WEFT_CALL_REFUSED)
            return weft_fail(WEFT_ERR_REFUSED, "%s refused %s",
                             weft_monitor_local_name(rounds->monitor, rank).chars,
                             (const char *)weft_rounds_incoming(rounds, rank, WEFT_MESSAGE_BYTES));
    }
    return weft_headers_compare(rounds->headers, rounds->size) == WEFT_AGREED ? WEFT_OK
                                                                              : WEFT_DISAGREED;
}

weft_status weft_rounds_exchange(weft_rounds *rounds)
{
    if (rounds->compared) {
        WEFT_TRY(weft_local_monitor_check(&rounds->monitor->local));
        return publish_and_wait(rounds);
    }
    rounds->compared = true;
    weft_header *header = &next_message(rounds)->header;
    *header = weft_header_of(rounds->call, rounds->rank, rounds->size);
    WEFT_TRY(publish_and_wait(rounds));
    return all_headers_are(rounds, header) ? WEFT_OK : compare_headers(rounds);
}

weft_status weft_rounds_all(weft_rounds *rounds, bool *value)
{
    *(bool *)weft_rounds_outgoing(rounds, sizeof *value) = *value;
    WEFT_TRY(weft_rounds_exchange(rounds));
    for (int rank = 0; *value && rank < rounds->size; rank++)
        *value = *(const bool *)weft_rounds_incoming(rounds, rank, sizeof *value);
    return WEFT_OK;
}

weft_status weft_rounds_run_ahead(weft_rounds *rounds)
{
    WEFT_TRY(weft_local_monitor_check(&rounds->monitor->local));
    publish(rounds, NULL);
    weft_eventcount_notify(rounds->slots.eventcount);
    rounds->ahead = true;
    const weft_status status = await_round(rounds);
    rounds->ahead = false;
    rounds->arrived = 0;
    return status;
}

static void lay_out(weft_rounds *rounds, weft_arena *arena)
{
    const size_t size = (size_t)rounds->size;

    rounds->headers = weft_arena_take(arena, size * sizeof *rounds->headers);
    rounds->sent = weft_arena_take(arena, size * sizeof *rounds->sent);
    rounds->received = weft_arena_take(arena, size * sizeof *rounds->received);
    rounds->sources = weft_arena_take(arena, size * sizeof *rounds->sources);
    rounds->inputs =
        weft_arena_take(arena, WEFT_MAX_TEAM * (size * sizeof *rounds->inputs + WEFT_CACHE_LINE));
    rounds->scratch = arena->memory;
}

weft_status weft_rounds_open(weft_rounds *rounds, weft_monitor *monitor, const weft_slots *slots,
                             const weft_kernels *kernels)
{
    weft_arena arena = {0};

    rounds->monitor = monitor;
    rounds->segment = monitor->local.segment;
    rounds->slots = *slots;
    rounds->kernels = kernels;
    rounds->cores = 1;
    rounds->rank = monitor->local.rank;
    rounds->size = (int)slots->ranks;
    lay_out(rounds, &arena);
    WEFT_TRY(weft_arena_reserve_zeros(&arena, "a group"));
    lay_out(rounds, &arena);
    return WEFT_OK;
}

void weft_rounds_close(weft_rounds *rounds)
{
    free(rounds->scratch);
}

void weft_rounds_tune(weft_rounds *rounds, const weft_tuning *tuning)
{
    rounds->tuning = *tuning;
    rounds->copier = weft_copier_for(rounds->kernels, tuning, rounds->monitor->local.size);
}

#include "monitor/local.h"

#include "base/inlining.h"
#include "base/process.h"

void weft_peers_enter(weft_peers *peers, weft_segment *segment)
{
    weft_member *self = &segment->commons->members[peers->rank];

    peers->segment = segment;
    peers->commons = segment->commons;
    weft_cpus_find(&self->cpus);
    self->process = weft_process_id();
    atomic_store(&self->presence, WEFT_PRESENT);
}

void weft_peers_depart(weft_peers *peers)
{
    if (!peers->segment)
        return;
    atomic_store(&peers->commons->members[peers->rank].presence, WEFT_DEPARTED);
    weft_segment_release(peers->segment);
    peers->segment = NULL;
    peers->commons = NULL;
}

static void inspect(void *state, int rank, weft_chain *chain)
{
    const weft_peers *peers = state;
    const weft_chain_slot *slot = &peers->segment->chains[rank];
    const bool is_gone = weft_peers_is_gone(peers, rank);
    const uint64_t last_call = atomic_load(&peers->commons->members[rank].last_call);

    if (is_gone) {
        weft_chain_start(chain, peers->job_ranks[rank], WEFT_END_GONE);
        weft_slot_read_failure(slot, last_call, chain->failure);
    } else if (weft_segment_is_stopped(peers->segment, rank)) {
        weft_chain_start(chain, peers->job_ranks[rank], WEFT_END_STOPPED);
    } else {
        weft_slot_read_chain(slot, peers->job_ranks[rank], last_call, chain);
    }
}

void weft_peers_add_node(weft_peers *peers, weft_node *node, const weft_roster *roster)
{
    const uint32_t id = (uint32_t)weft_hash(roster->key.address, peers->segment->inode);

    weft_node_add(node,
                  &(weft_node_setup){.owner = roster->owner,
                                     .group = peers->whole ? peers->whole->id : id,
                                     .rank = peers->rank,
                                     .size = peers->size,
                                     .job_ranks = peers->job_ranks,
                                     .slot = &peers->segment->chains[peers->rank],
                                     .last_call = &peers->commons->members[peers->rank].last_call,
                                     .inspect = inspect,
                                     .state = peers});
    peers->node = node;
}

/* A failure of start-up is published by the group, and one of a whole by its sentinel. */
WEFT_SLOW_PATH static weft_status raise_cause(const weft_peers *peers, const weft_error *cause)
{
    if (!peers->whole && peers->node->setup.slot)
        weft_node_publish_failure(peers->node, cause->message);
    return weft_error_raise(cause);
}

weft_status weft_peers_check(const weft_peers *peers)
{
    const int breaker = atomic_load(&peers->commons->breaker);
    return breaker == 0 ? WEFT_OK : raise_cause(peers, &peers->commons->members[breaker - 1].cause);
}

weft_status weft_peers_break(weft_peers *peers, weft_status status)
{
    weft_commons *commons = peers->commons;
    int nobody = 0;

    /* The cause is whole before anyone is pointed to it, even if this process dies in between. */
    weft_process_lock();
    if (!peers->has_cause)
        weft_error_keep(&commons->members[peers->rank].cause, status);
    peers->has_cause = true;
    weft_process_unlock();
    if (atomic_compare_exchange_strong(&commons->breaker, &nobody, peers->rank + 1)) {
        weft_bell_ring(&commons->bell);
        for (int rank = 0; rank < peers->size; rank++)
            weft_bell_ring(&commons->members[rank].doorbell);
    }
    return weft_peers_check(peers);
}

bool weft_peers_is_gone(const weft_peers *peers, int rank)
{
    const weft_presence presence = atomic_load(&peers->commons->members[rank].presence);
    return presence == WEFT_DEPARTED ||
           (presence == WEFT_PRESENT && !weft_segment_is_held(peers->segment, rank));
}

bool weft_peers_has_departed(const weft_peers *peers, int rank)
{
    return atomic_load(&peers->commons->members[rank].presence) == WEFT_DEPARTED;
}

weft_text weft_peers_name(const weft_peers *peers, int rank)
{
    const weft_whole *whole = peers->whole;
    return whole ? whole->name(whole->state, whole->ranks[rank])
                 : weft_rank_name(peers->job_ranks, rank);
}

const char *weft_peers_fate(const weft_peers *peers, int rank)
{
    return weft_peers_has_departed(peers, rank) || weft_peers_is_closing(peers, rank)
               ? WEFT_DESTROYED
               : WEFT_DIED;
}

weft_status weft_peers_lose(weft_peers *peers, int rank, const char *during)
{
    const char *fate = weft_peers_fate(peers, rank);
    const weft_whole *whole = peers->whole;

    if (weft_peers_broken(peers))
        return weft_peers_check(peers);
    return weft_peers_break(peers,
                            whole ? whole->lose(whole->state, whole->ranks[rank], fate, during)
                                  : weft_blame_loss(weft_peers_cast(peers), rank, fate, during));
}

typedef struct suspicion {
    const weft_peers *peers;
    bool (*is_late)(const void *context, int rank);
    const void *context;
} suspicion;

static bool describe_late(const void *context, int rank, weft_text *state)
{
    const suspicion *self = context;
    const weft_member *member = &self->peers->commons->members[rank];

    if (atomic_load(&member->presence) == WEFT_ABSENT)
        weft_text_add(state, WEFT_NEVER_ARRIVED);
    else
        weft_describe_last_call(atomic_load(&member->last_call), state);
    return self->is_late(self->context, rank);
}

weft_status weft_peers_give_up(weft_peers *peers, weft_status status, const char *during,
                               uint64_t timeout_ms, bool (*is_late)(const void *context, int rank),
                               const void *context)
{
    const weft_whole *whole = peers->whole;
    weft_error own;

    if (weft_peers_broken(peers) && status != WEFT_ERR_INTERRUPTED)
        return weft_peers_check(peers);
    weft_error_keep(&own,
                    whole ? whole->give_up(whole->state, status, during, timeout_ms)
                          : weft_blame_wait(weft_peers_cast(peers), status, during, timeout_ms,
                                            describe_late, &(suspicion){peers, is_late, context}));
    if (status != WEFT_ERR_INTERRUPTED)
        return weft_peers_break(peers, own.status);
    weft_peers_break(peers, WEFT_ERR_ABORTED);
    return weft_fail(status, "%s", own.message);
}

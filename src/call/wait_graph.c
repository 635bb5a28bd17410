#include "call/wait_graph.h"

#include "base/clock.h"
#include "base/inlining.h"

#include <pthread.h>
#include <string.h>

/* A wait inspects only this many of the ranks that it needs, since each costs system calls. Ranks
 * that are late together usually have one cause. */
enum { MAX_INSPECTED = 8 };

/* This many ranks of a machine trace their waits at every watch. More of them trace less often, so
 * that a stalled job leaves the cores to the rank that it waits for. */
enum { TRACES_PER_PERIOD = 128 };

/* Between its traces a wait renews its chain at every so many watches, lest it look frozen. */
enum { WATCHES_PER_RENEWAL = 8 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* The newest first. So in a group across hosts, shared memory is asked before the network. */
static weft_list nodes;

static void forget_parents_nodes(void)
{
    pthread_mutex_init(&lock, NULL);
    nodes = (weft_list){NULL, NULL};
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_parents_nodes);
}

/* ---- These functions need the lock. */

static bool are_of_one_rank(const weft_node *a, const weft_node *b)
{
    return atomic_load(a->setup.owner) == atomic_load(b->setup.owner);
}

static int find_member(const weft_node *node, int job_rank)
{
    for (int rank = 0; rank < node->setup.size; rank++)
        if (node->setup.job_ranks[rank] == job_rank)
            return rank;
    return -1;
}

static bool passes_through(const weft_chain *chain, size_t first_hop, int rank)
{
    for (size_t i = first_hop; i < chain->count; i++)
        if (chain->hops[i].rank == rank)
            return true;
    return false;
}

/* Whether the chain ends at another rank that is late by itself, and not through `wait`. It may
 * then pass through another wait of this rank's without being a cycle. */
static bool leads_out(const weft_chain *chain, int own_rank, const weft_hop *wait)
{
    for (const weft_hop *hop = chain->hops; wait && hop < chain->hops + chain->count; hop++)
        if (hop->rank == own_rank && hop->group == wait->group &&
            weft_hop_is_collective(hop) == weft_hop_is_collective(wait))
            return false;
    return chain->end >= WEFT_END_BUSY && chain->end != WEFT_END_DEADLOCK &&
           chain->last != own_rank;
}

/* `wait` is the wait that will publish the chain, or NULL for a message. */
static void trace(const weft_node *node, int rank, const weft_hop *wait, weft_chain *chain)
{
    const weft_node_setup *own = &node->setup;
    const int job_rank = own->job_ranks[rank];

    weft_chain_start(chain, job_rank, WEFT_END_UNKNOWN);
    WEFT_FOR_EACH (weft_node, each, &nodes) {
        const bool serves = each->setup.inspect && are_of_one_rank(each, node) &&
                            (!own->inspect || each->setup.group == own->group);
        const int member = !serves ? -1 : each == node ? rank : find_member(each, job_rank);
        if (member < 0)
            continue;
        each->setup.inspect(each->setup.state, member, chain);
        /* A rank that has left one group may still be in the next. */
        if (chain->end != WEFT_END_GONE || chain->failure[0] != '\0')
            break;
    }
    if (leads_out(chain, own->job_ranks[own->rank], wait))
        return;
    weft_chain_cut_cycle(chain, own->job_ranks[own->rank], (uint32_t)own->group);
    /* That cycle runs through another wait of this rank's, which may only follow from this one. */
    if (chain->end == WEFT_END_DEADLOCK && passes_through(chain, 0, own->job_ranks[own->rank]))
        chain->end = WEFT_END_CYCLE;
}

static bool is_likelier_cause(const weft_chain *a, const weft_chain *b)
{
    return a->end != b->end ? a->end > b->end : a->count < b->count;
}

static bool is_circular(const weft_chain *chain)
{
    return chain->end == WEFT_END_CYCLE || chain->end == WEFT_END_DEADLOCK ||
           passes_through(chain, 1, chain->hops[0].rank);
}

/* Whether a wait reaches a rank that may be late by itself, before it returns to its own rank. */
static bool reaches_late_rank(const weft_chain *chain)
{
    for (size_t i = 1; i < chain->count; i++)
        if (chain->hops[i].rank == chain->hops[0].rank || chain->hops[i].is_asynchronous)
            return chain->hops[i].rank != chain->hops[0].rank;
    return chain->end >= WEFT_END_BUSY && chain->end != WEFT_END_DEADLOCK;
}

/* The call that the others wait for may be queued behind `a`, so `a` may be all that keeps the
 * cycle of `b` closed. */
static bool is_way_out(const weft_chain *a, const weft_chain *b)
{
    /* A rank that does not run is a surer cause than an asynchronous hop, whose rank may be busy.
     */
    const bool is_surer = a->end >= WEFT_END_SILENT && !is_circular(a);
    return reaches_late_rank(a) && is_circular(b) && (is_surer || !reaches_late_rank(b));
}

static bool explains_rank_better(const weft_chain *a, const weft_chain *b)
{
    if (is_way_out(a, b) || is_way_out(b, a))
        return is_way_out(a, b);
    return a->hops[0].is_asynchronous != b->hops[0].is_asynchronous ? b->hops[0].is_asynchronous
                                                                    : is_likelier_cause(a, b);
}

/* Writes the one wait that best explains the rank of `node` into all of its groups. */
static void publish(const weft_node *node)
{
    const weft_chain *best = NULL;

    WEFT_FOR_EACH (weft_node, each, &nodes)
        for (int kind = 0; kind < WEFT_WAIT_KINDS && are_of_one_rank(each, node); kind++)
            if (each->waits[kind].count > 0 &&
                (!best || explains_rank_better(&each->waits[kind], best)))
                best = &each->waits[kind];
    WEFT_FOR_EACH (weft_node, each, &nodes)
        if (each->setup.slot && are_of_one_rank(each, node))
            weft_slot_write_chain(each->setup.slot, best);
}

/* Finds whom the wait needs, and puts `hop` before the chain that is the likeliest cause. */
static void trace_wait(weft_node *node, weft_wait_kind kind, weft_hop hop, weft_awaits *awaits,
                       const void *context)
{
    const weft_node_setup *own = &node->setup;
    weft_chain *best = &node->waits[kind], chain;
    weft_rank_set awaited = {{0}};
    int inspected = 0;

    weft_chain_start(best, hop.rank, WEFT_END_UNKNOWN);
    for (int rank = 0; rank < own->size; rank++) {
        if (rank == own->rank || !awaits(context, rank))
            continue;
        weft_ranks_add(awaited.words, own->group_ranks ? own->group_ranks[rank] : rank);
        if (inspected == MAX_INSPECTED)
            continue;
        trace(node, rank, &hop, &chain);
        if (inspected++ == 0 || is_likelier_cause(&chain, best))
            memcpy(best, &chain, weft_chain_bytes(&chain));
    }
    if (inspected > 0)
        weft_chain_prepend(best, hop);
    weft_group_report_awaited(own->report, kind, &awaited,
                              best->end == WEFT_END_STOPPED ? best->last : -1);
}

/* ---- These functions take the lock. */

void weft_node_add(weft_node *node, const weft_node_setup *setup)
{
    node->setup = *setup;
    node->watches = 0;
    atomic_init(&node->has_failed, false);
    for (int kind = 0; kind < WEFT_WAIT_KINDS; kind++) {
        atomic_init(&node->is_waiting[kind], false);
        node->waits[kind].count = 0;
    }
    weft_group_report_identify(setup->report, setup->group, atomic_load(setup->owner));
    pthread_mutex_lock(&lock);
    weft_list_prepend(&nodes, &node->link);
    pthread_mutex_unlock(&lock);
}

void weft_node_remove(weft_node *node)
{
    for (int kind = 0; kind < WEFT_WAIT_KINDS; kind++)
        weft_node_end_wait(node, kind);
    pthread_mutex_lock(&lock);
    WEFT_FOR_EACH (weft_node, each, &nodes)
        if (each == node) /* not found in a child that was forked during start-up */
            weft_list_remove(&nodes, &node->link);
    pthread_mutex_unlock(&lock);
}

WEFT_SLOW_PATH void weft_node_publish_wait(weft_node *node, weft_wait_kind kind, weft_hop hop,
                                           weft_awaits *awaits, const void *context)
{
    const weft_node_setup *own = &node->setup;
    const uint64_t now = weft_now();
    /* One period has passed when a wait is first watched. */
    const uint64_t pause =
        (uint64_t)(own->machine_ranks - 1) / TRACES_PER_PERIOD * WEFT_CLOCK_PERIOD;

    hop.rank = own->job_ranks[own->rank];
    hop.group = (uint32_t)own->group;
    if (kind == WEFT_IN_COLLECTIVE &&
        weft_is_main_thread()) /* the call's own thread publishes it */
        hop.main_wait = WEFT_MAIN_WAITS_HERE;
    weft_group_report_wait(own->report, kind, hop);
    pthread_mutex_lock(&lock);
    if (!atomic_exchange(&node->is_waiting[kind], true))
        node->next_trace[kind] = now + pause;
    const bool traces = now >= node->next_trace[kind];
    if (traces) {
        node->next_trace[kind] = pause > 0 ? now + pause + WEFT_CLOCK_PERIOD : 0;
        trace_wait(node, kind, hop, awaits, context);
    }
    if (traces || ++node->watches % WATCHES_PER_RENEWAL == 0)
        publish(node);
    pthread_mutex_unlock(&lock);
}

WEFT_SLOW_PATH void weft_node_withdraw_wait(weft_node *node, weft_wait_kind kind)
{
    pthread_mutex_lock(&lock);
    node->is_waiting[kind] = false;
    node->waits[kind].count = 0;
    weft_group_report_end_wait(node->setup.report, kind);
    publish(node);
    pthread_mutex_unlock(&lock);
}

void weft_node_trace(const weft_node *node, int rank, weft_chain *chain)
{
    pthread_mutex_lock(&lock);
    trace(node, rank, NULL, chain);
    pthread_mutex_unlock(&lock);
}

WEFT_SLOW_PATH void weft_node_publish_failure(weft_node *node, const char *cause)
{
    if (node->has_failed)
        return;
    weft_group_report_failure(node->setup.report, cause);
    /* If this failure follows from another, only the original is published. */
    const char *earlier = strstr(cause, WEFT_EARLIER_FAILURE);
    weft_text first = weft_format("%s", earlier ? earlier + strlen(WEFT_EARLIER_FAILURE) : cause);

    pthread_mutex_lock(&lock);
    WEFT_FOR_EACH (weft_node, each, &nodes) {
        const weft_node_setup *other = &each->setup;
        if (node->has_failed || !other->slot || !are_of_one_rank(each, node) ||
            other->group == node->setup.group || atomic_load(other->last_call) & WEFT_FAILED_SINCE)
            continue;
        weft_slot_write_failure(other->slot, &first);
        atomic_fetch_or(other->last_call, WEFT_FAILED_SINCE);
        if (other->on_failure)
            other->on_failure(other->state);
    }
    /* Set last: a thread that sees the flag returns its error, and may end the process. */
    node->has_failed = true;
    pthread_mutex_unlock(&lock);
}

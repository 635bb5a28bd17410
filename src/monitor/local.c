#include "monitor/local.h"

#include "base/amx.h"
#include "base/inlining.h"
#include "base/process.h"

void weft_local_monitor_enter(weft_local_monitor *monitor, weft_segment *segment)
{
    weft_rank_state *self = &segment->control->members[monitor->rank];

    monitor->segment = segment;
    monitor->control = segment->control;
    weft_cpus_find(&self->cpus);
    self->prefers_pytorch = weft_amx_prefers_pytorch();
    self->process = weft_process_id();
    atomic_store(&self->state, WEFT_PRESENT);
}

void weft_local_monitor_depart(weft_local_monitor *monitor)
{
    if (!monitor->segment)
        return;
    atomic_store(&monitor->control->members[monitor->rank].state, WEFT_DEPARTED);
    weft_segment_release(monitor->segment);
    monitor->segment = NULL;
    monitor->control = NULL;
}

static void inspect(void *state, int rank, weft_chain *chain)
{
    const weft_local_monitor *monitor = state;
    const weft_chain_slot *slot = &monitor->segment->chains[rank];
    const bool is_gone = weft_local_monitor_is_gone(monitor, rank);
    const uint64_t last_call = atomic_load(&monitor->control->members[rank].last_call);

    if (is_gone) {
        weft_chain_start(chain, monitor->job_ranks[rank], WEFT_END_GONE);
        weft_slot_read_failure(slot, last_call, chain->failure);
    } else if (weft_segment_is_stopped(monitor->segment, rank)) {
        weft_chain_start(chain, monitor->job_ranks[rank], WEFT_END_STOPPED);
    } else {
        weft_slot_read_chain(slot, monitor->job_ranks[rank], last_call, chain);
    }
}

void weft_local_monitor_add_node(weft_local_monitor *monitor, weft_node *node,
                                 const _Atomic uint64_t *owner, uint64_t id, int machine_ranks)
{
    weft_node_add(
        node, &(weft_node_setup){.owner = owner,
                                 .group = id,
                                 .rank = monitor->rank,
                                 .size = monitor->size,
                                 .job_ranks = monitor->job_ranks,
                                 .report = monitor->report,
                                 .group_ranks = monitor->group_ranks,
                                 .machine_ranks = machine_ranks,
                                 .slot = &monitor->segment->chains[monitor->rank],
                                 .last_call = &monitor->control->members[monitor->rank].last_call,
                                 .inspect = inspect,
                                 .state = monitor});
    monitor->node = node;
}

/* The group publishes a failure of start-up, and the remote monitor that of a group across
 * hosts. */
WEFT_SLOW_PATH static weft_status raise_cause(const weft_local_monitor *monitor,
                                              const weft_error *cause)
{
    if (!monitor->group_ranks && monitor->node->setup.slot)
        weft_node_publish_failure(monitor->node, cause->message);
    return weft_error_raise(cause);
}

bool weft_local_monitor_arrive(weft_local_monitor *monitor, weft_call_kind kind, uint64_t sequence)
{
    const weft_rank_state *members = monitor->control->members;
    const uint64_t least = weft_last_call(WEFT_CALL_NONE, sequence);

    /* Peers poll this cache line, so a repeated call leaves it alone. */
    if (atomic_load(&members[monitor->rank].last_call) < least)
        weft_local_monitor_note_call(monitor, kind, sequence);
    for (int rank = 0; rank < monitor->size; rank++)
        if (atomic_load(&members[rank].last_call) < least)
            return false;
    return true;
}

weft_status weft_local_monitor_check(const weft_local_monitor *monitor)
{
    const int first_failed = atomic_load(&monitor->control->first_failed);
    return first_failed == 0
               ? WEFT_OK
               : raise_cause(monitor, &monitor->control->members[first_failed - 1].cause);
}

weft_status weft_local_monitor_break(weft_local_monitor *monitor, weft_status status)
{
    weft_shm_control *control = monitor->control;
    int nobody = 0;

    /* The cause is written before `first_failed` points to it, in case this process dies in
     * between. */
    weft_process_lock();
    if (!monitor->has_cause)
        weft_error_keep(&control->members[monitor->rank].cause, status);
    monitor->has_cause = true;
    weft_process_unlock();
    if (atomic_compare_exchange_strong(&control->first_failed, &nobody, monitor->rank + 1)) {
        weft_eventcount_notify(&control->eventcount);
        for (int rank = 0; rank < monitor->size; rank++)
            weft_eventcount_notify(&control->members[rank].fifo_eventcount);
    }
    return weft_local_monitor_check(monitor);
}

/* The kernel walks all of a file's locks to test one, so a larger group tests them less often. */
static uint64_t probe_period(const weft_local_monitor *monitor)
{
    enum { RANKS_PER_PERIOD = 512 };
    return WEFT_CLOCK_PERIOD * weft_divide_up((size_t)monitor->size, RANKS_PER_PERIOD);
}

bool weft_local_monitor_takes_scan(const weft_local_monitor *monitor)
{
    if (monitor->size <= WEFT_FEW_RANKS)
        return true;
    uint64_t last = atomic_load(&monitor->control->scanned_at);
    const uint64_t now = weft_monotonic();
    return now - last >= WEFT_CLOCK_PERIOD &&
           atomic_compare_exchange_strong(&monitor->control->scanned_at, &last, now);
}

static bool is_alive(const weft_local_monitor *monitor, int rank)
{
    _Atomic uint64_t *probed_at = &monitor->control->members[rank].probed_at;

    if (monitor->size <= WEFT_FEW_RANKS)
        return weft_segment_is_held(monitor->segment, rank);
    const uint64_t last = atomic_load(probed_at), now = weft_monotonic();
    if (now - last < probe_period(monitor))
        return true;
    if (!weft_segment_is_held(monitor->segment, rank))
        return false;
    atomic_store(probed_at, now);
    return true;
}

bool weft_local_monitor_is_gone(const weft_local_monitor *monitor, int rank)
{
    const weft_attach_state state = atomic_load(&monitor->control->members[rank].state);
    return state == WEFT_DEPARTED || (state == WEFT_PRESENT && !is_alive(monitor, rank));
}

const char *weft_local_monitor_exit_reason(const weft_local_monitor *monitor, int rank)
{
    const weft_rank_state *member = &monitor->control->members[rank];
    return member->state == WEFT_DEPARTED || member->is_closing ? WEFT_DESTROYED : WEFT_DIED;
}

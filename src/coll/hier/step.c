#include "coll/hier/step.h"

#include "coll/shm/collectives.h"

weft_status weft_local_step(weft_hier_group *hier, weft_call step)
{
    step.sequence = hier->monitor->call->sequence;
    step.timeout_ms = hier->monitor->call->timeout_ms;
    return weft_shm_run(hier->local_group, &step);
}

void weft_step_reset(weft_step *step, uint32_t part)
{
    step->part = part;
    step->count = 0;
    *step->local = (weft_batch){WEFT_CALL_BATCH, WEFT_CHANNEL_COLLECTIVE, step->local->transfers};
}

void weft_step_add(const weft_hier_group *hier, weft_step *step, weft_p2p_kind direction, int peer,
                   const void *data, size_t bytes)
{
    if (bytes == 0)
        return;
    if (hier->topology.host_of[peer] == hier->host)
        step->local->transfers[step->local->count++] =
            (weft_transfer){{direction, {(void *)data, bytes, WEFT_BYTES, NULL}, peer}};
    else
        step->fragments[step->count++] = (weft_fragment){
            .direction = direction, .peer = peer, .data = (char *)data, .bytes = bytes};
}

static bool has_local(const weft_step *step)
{
    return step->local && step->local->count > 0;
}

void weft_step_post(weft_hier_group *hier, const weft_step *step)
{
    weft_p2p *p2p = hier->p2p;

    pthread_mutex_lock(&p2p->lock);
    for (weft_fragment *each = step->fragments; each < step->fragments + step->count; each++) {
        each->header = (weft_fragment_header){.kind = WEFT_MESSAGE_COLLECTIVE,
                                              .part = step->part,
                                              .id = p2p->net.fragments.collective_id};
        weft_fragments_post(&p2p->net.fragments, each);
    }
    if (has_local(step) && !p2p->is_stopped) {
        weft_match_classify(&p2p->matcher, step->local);
        weft_p2p_start(p2p, step->local);
    }
    weft_p2p_progress(p2p, true);
    pthread_mutex_unlock(&p2p->lock);
}

/* ---- Waiting. These functions need the lock. */

typedef struct step_wait {
    weft_hier_group *hier;
    const weft_step *step;
    size_t next; /* the fragments before this are done */
} step_wait;

static bool is_fragment_done(const weft_fragment *fragment)
{
    return fragment->state == WEFT_DELIVERED ||
           (fragment->state == WEFT_FAILED && fragment->may_fail);
}

static bool is_step_done(const weft_p2p_waiter *waiter)
{
    step_wait *self = waiter->context;
    const weft_step *step = self->step;

    while (self->next < step->count && is_fragment_done(&step->fragments[self->next]))
        self->next++;
    return self->next == step->count && (!has_local(step) || atomic_load(&step->local->done));
}

static weft_rank_set find_awaited(const step_wait *self)
{
    const weft_step *step = self->step;
    weft_rank_set awaited = {{0}};

    for (size_t i = self->next; i < step->count; i++)
        if (!is_fragment_done(&step->fragments[i]))
            weft_ranks_add(awaited.words, step->fragments[i].peer);
    if (has_local(step))
        weft_batch_find_awaited(step->local, self->hier->rank, self->hier->size, &awaited);
    return awaited;
}

/* Takes what has arrived from `rank`, and returns whether the step still needs more from it. */
static bool awaits_after_progress(const weft_p2p_waiter *waiter, int rank, weft_rank_set *awaited)
{
    while (weft_ranks_have(awaited, rank) && weft_p2p_progress(waiter->p2p, true))
        *awaited = find_awaited(waiter->context);
    return weft_ranks_have(awaited, rank);
}

/* No rank ends a collective before all have begun it. So if a rank has died while `peer` has not
 * begun this one, the collective cannot end, however long `peer` may take to notice. */
static bool died_before_start(const weft_monitor *monitor, int dead, int peer)
{
    const uint64_t since = weft_remote_monitor_gone_since(monitor->remote, dead);
    weft_rank_status report;

    return weft_now() >= weft_after(since, WEFT_GRACE_MS) &&
           weft_remote_monitor_query(monitor->remote, peer, since, &report) &&
           report.sequence < monitor->call->sequence;
}

static void watch_step(const weft_p2p_waiter *waiter)
{
    weft_p2p *p2p = waiter->p2p;
    weft_monitor *monitor = p2p->monitor;
    const int dead = weft_remote_monitor_first_dead(monitor->remote);
    const weft_text during = weft_name_hier_call(monitor->call);
    weft_rank_set awaited = find_awaited(waiter->context);

    for (int rank = 0; rank < monitor->names.size; rank++) {
        if (!weft_ranks_have(&awaited, rank))
            continue;
        weft_text exit_reason = {""};
        const bool is_lost = weft_p2p_is_lost(p2p, rank, &exit_reason);
        if (is_lost || weft_p2p_is_closing(p2p, rank)) {
            if (awaits_after_progress(waiter, rank, &awaited))
                weft_monitor_lose(monitor, rank, is_lost ? exit_reason.chars : WEFT_DESTROYED,
                                  during.chars);
        } else if (dead >= 0 && died_before_start(monitor, dead, rank)) {
            weft_monitor_lose(monitor, dead, WEFT_DIED, during.chars);
        }
    }
    weft_node_publish_wait(monitor->names.node, WEFT_IN_COLLECTIVE, weft_hop_of(monitor->call),
                           weft_ranks_have, &awaited);
}

/* ---- These functions take the lock. */

static weft_status give_up(const step_wait *self, weft_status status)
{
    const weft_hier_group *hier = self->hier;
    const weft_call *call = hier->monitor->call;
    weft_failed_wait wait = {weft_name_hier_call(call), call->timeout_ms, call->sequence};

    pthread_mutex_lock(&hier->p2p->lock);
    wait.awaited = find_awaited(self);
    pthread_mutex_unlock(&hier->p2p->lock);
    return weft_monitor_give_up(hier->monitor, status, &wait);
}

weft_status weft_step_wait(weft_hier_group *hier, const weft_step *step)
{
    step_wait self = {hier, step};
    weft_p2p_waiter waiter = {hier->p2p,        NULL,  is_step_done,
                              watch_step,       &self, hier->monitor->call->timeout_ms,
                              .polls_net = true};
    weft_status status = weft_p2p_wait(&waiter);

    if (status != WEFT_OK)
        status = give_up(&self, status);
    else if (hier->p2p->is_stopped && !is_step_done(&waiter))
        status = weft_p2p_check(hier->p2p);
    else if (has_local(step) && weft_error_raise(&step->local->error) != WEFT_OK)
        status = weft_monitor_break(hier->monitor, step->local->error.status);
    weft_node_end_wait(hier->monitor->names.node, WEFT_IN_COLLECTIVE);
    return status;
}

weft_status weft_hier_release_buffers(weft_hier_group *hier, weft_status status)
{
    if (status == WEFT_OK)
        return WEFT_OK;
    const weft_error outcome = weft_error_capture(status);
    pthread_mutex_lock(&hier->p2p->lock);
    weft_p2p_progress(hier->p2p, true);
    pthread_mutex_unlock(&hier->p2p->lock);
    return weft_error_raise(&outcome);
}

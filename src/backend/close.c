/* Leaving and closing a back end, at its group's destruction or at exit. */
#include "backend/state.h"

#include "base/process.h"
#include "coll/hier/collectives.h"
#include "coll/shm/alloc.h"
#include "p2p/p2p.h"

#include <stdlib.h>

void weft_shm_leave(void *state)
{
    weft_shm_state *self = state;
    const weft_error kept = weft_error_save();
    atomic_store(&self->monitor.local.leaving, true);
    if (self->monitor.has_local)
        weft_eventcount_notify(&self->monitor.local.control->eventcount);
    weft_p2p_stop(&self->p2p);
    weft_error_raise(&kept);
}

static void close_local_group(weft_shm_state *self)
{
    weft_alloc_detach(&self->rounds);
    weft_rounds_close(&self->rounds);
    weft_p2p_close(&self->p2p);
    if (self->monitor.local.node == &self->node)
        weft_node_remove(&self->node);
    weft_local_monitor_depart(&self->monitor.local);
}

void weft_shm_close(void *state)
{
    close_local_group(state);
    free(state);
}

void weft_hosts_leave(void *state)
{
    weft_hosts_state *self = state;

    if (!self->base.monitor.remote || atomic_exchange(&self->has_left, true))
        return;
    const weft_error kept = weft_error_save();
    /* Before the flag, so that no wait ends with a vaguer cause. After it, for a collective that
     * began in between. */
    weft_hier_break_if_running(&self->hier);
    atomic_store(&self->base.monitor.local.leaving, true);
    weft_hier_break_if_running(&self->hier);
    weft_shm_leave(state);
    weft_error_raise(&kept);
}

static pthread_mutex_t registry_lock = PTHREAD_MUTEX_INITIALIZER;
static weft_list registry;
static _Atomic unsigned registry_generation;

static void leave_all(int exit_status)
{
    (void)exit_status;
    if (registry_generation != weft_process_generation())
        return;
    pthread_mutex_lock(&registry_lock);
    WEFT_FOR_EACH (weft_hosts_state, each, &registry)
        weft_hosts_leave(each);
    pthread_mutex_unlock(&registry_lock);
}

/* A forked child gets here only if its parent's registry was empty: otherwise UCX does not open. */
void weft_hosts_register(weft_hosts_state *self)
{
    weft_process_at_exit(WEFT_EXIT_LEAVE, leave_all);
    pthread_mutex_lock(&registry_lock);
    registry_generation = weft_process_generation();
    weft_list_prepend(&registry, &self->link);
    self->is_registered = true;
    pthread_mutex_unlock(&registry_lock);
}

void weft_hosts_close(void *state)
{
    weft_hosts_state *self = state;
    weft_runtime *runtime = self->runtime;

    if (self->is_registered) {
        pthread_mutex_lock(&registry_lock);
        weft_list_remove(&registry, &self->link);
        pthread_mutex_unlock(&registry_lock);
    }
    if (self->base.monitor.remote)
        weft_remote_monitor_stop(self->base.monitor.remote);
    close_local_group(&self->base);
    weft_hier_close(&self->hier);
    free(self->local_job_ranks);
    free(self->infos);
    free(self);
    weft_runtime_release(runtime);
}

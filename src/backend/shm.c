#include "backend/shm.h"

#include "base/inlining.h"
#include "bootstrap/local_join.h"
#include "coll/shm/alloc.h"
#include "coll/shm/collectives.h"
#include "coll/shm/produce.h"
#include "p2p/progress.h"

#include <stdlib.h>

typedef struct shm {
    weft_local_monitor monitor;
    weft_courier courier;
    weft_rounds rounds;
    weft_node node;
} shm;

static void notice_crowding(const weft_local_monitor *monitor)
{
    const weft_rank_state *members = monitor->control->members;
    weft_crowd crowd = {&members[monitor->rank].cpus};

    for (int rank = 0; rank < monitor->size; rank++)
        weft_crowd_add(&crowd, &members[rank].cpus);
    weft_crowd_adapt(&crowd);
}

weft_status weft_shm_open(const weft_group_config *config, weft_backend_instance *instance)
{
    shm *self = config->failure.status == WEFT_OK ? weft_calloc(sizeof *self, "a group") : NULL;
    if (!self) {
        weft_group_config failed = *config;
        if (failed.failure.status == WEFT_OK)
            weft_error_keep(&failed.failure, WEFT_ERR_RESOURCE);
        return weft_meet(&failed, &(weft_local_monitor){.rank = config->rank,
                                                        .size = config->size,
                                                        .node = config->start_up});
    }

    self->monitor = (weft_local_monitor){.rank = config->rank,
                                         .size = config->size,
                                         .job_ranks = config->job_ranks,
                                         .hier_parent = config->hier_parent,
                                         .node = config->start_up};
    weft_status status = weft_meet(config, &self->monitor);
    if (status == WEFT_OK)
        status = weft_courier_open(&self->courier, &self->monitor);
    if (status != WEFT_OK) {
        if (self->monitor.control && self->monitor.control->has_turned_away)
            weft_report_turned_away(status);
        weft_local_monitor_depart(&self->monitor);
        free(self);
        return status;
    }
    weft_local_monitor_add_node(&self->monitor, &self->node, config->owner, config->key.address);
    weft_rounds_open(&self->rounds, &self->monitor, config->kernels);
    notice_crowding(&self->monitor);
    *instance = (weft_backend_instance){&weft_backend_shm, self, self->monitor.segment->inode,
                                        self->monitor.control->secret};
    return WEFT_OK;
}

WEFT_FAST_PATH static weft_status shm_run(void *state, const weft_call *call)
{
    weft_rounds *rounds = &((shm *)state)->rounds;

    WEFT_TRY(weft_rounds_begin(rounds, call));
    if (call->kind == WEFT_CALL_REFUSED) {
        weft_rounds_refuse(rounds, call->refusal);
        return WEFT_OK;
    }
    if (call->on_gpu)
        return weft_rounds_exchange(rounds);
    return call->kind == WEFT_CALL_ALLOC ? weft_shm_alloc(rounds, call)
                                         : weft_shm_collective(rounds, call);
}

static weft_status shm_produce(void *state, const weft_call *call, const weft_producer *producer)
{
    return weft_shm_produce(&((shm *)state)->rounds, call, producer);
}

static bool shm_try_refuse(void *state, const weft_call *call)
{
    return weft_rounds_all_arrived(&((shm *)state)->rounds) && shm_run(state, call) == WEFT_OK;
}

static void shm_post(void *state, weft_batch *batch)
{
    weft_courier_post(&((shm *)state)->courier, batch);
}

static weft_status shm_exchange(void *state, weft_batch *batch, void (*started)(void *),
                                void *context)
{
    return weft_courier_exchange(&((shm *)state)->courier, batch, started, context);
}

static weft_status shm_check(void *state)
{
    return weft_local_monitor_check(&((shm *)state)->monitor);
}

static weft_status shm_abort(void *state, weft_status status)
{
    return weft_local_monitor_break(&((shm *)state)->monitor, status);
}

static bool shm_has_destroyed(void *state, int rank)
{
    return weft_local_monitor_has_departed(&((shm *)state)->monitor, rank);
}

static bool shm_is_gone(void *state, int rank)
{
    return weft_local_monitor_is_gone(&((shm *)state)->monitor, rank);
}

static uint64_t shm_process_of(void *state, int rank)
{
    return ((shm *)state)->monitor.control->members[rank].process;
}

static void shm_explain(void *state, weft_status status)
{
    weft_diagnose_self(&((shm *)state)->node, status);
}

static weft_status shm_finalize(void *state, uint64_t deadline, uint64_t timeout_ms)
{
    (void)timeout_ms;
    return weft_courier_finalize(&((shm *)state)->courier, deadline);
}

void weft_shm_set_closing(void *state)
{
    const weft_local_monitor *monitor = &((shm *)state)->monitor;
    monitor->control->members[monitor->rank].is_closing = true;
}

static void shm_leave(void *state)
{
    shm *self = state;

    atomic_store(&self->monitor.leaving, true);
    weft_eventcount_notify(&self->monitor.control->eventcount);
    weft_courier_stop(&self->courier);
}

static void shm_close(void *state)
{
    shm *self = state;

    weft_alloc_detach(&self->rounds);
    weft_courier_close(&self->courier);
    weft_node_remove(&self->node);
    weft_local_monitor_depart(&self->monitor);
    free(self);
}

const weft_backend weft_backend_shm = {
    .name = "shm",
    .run = shm_run,
    .produce = shm_produce,
    .try_refuse = shm_try_refuse,
    .post = shm_post,
    .exchange = shm_exchange,
    .check = shm_check,
    .abort = shm_abort,
    .is_gone = shm_is_gone,
    .has_destroyed = shm_has_destroyed,
    .process_of = shm_process_of,
    .explain = shm_explain,
    .finalize = shm_finalize,
    .leave = shm_leave,
    .close = shm_close,
};

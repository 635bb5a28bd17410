/* The tables of the back ends `shm`, `hosts` and `ucx`. */
#include "backend/state.h"
#include "coll/hier/collectives.h"
#include "coll/shm/collectives.h"
#include "p2p/p2p.h"

static weft_shm_state *shm(void *state)
{
    return state;
}

static weft_hosts_state *hosts(void *state)
{
    return state;
}

/* ---- All back ends */

static void post(void *state, weft_batch *batch)
{
    weft_p2p_post(&shm(state)->p2p, batch);
}

static weft_status exchange(void *state, weft_batch *batch)
{
    return weft_p2p_exchange(&shm(state)->p2p, batch);
}

static weft_status finalize(void *state, uint64_t deadline, uint64_t timeout_ms)
{
    return weft_p2p_finalize(&shm(state)->p2p, deadline, timeout_ms);
}

static weft_status check(void *state)
{
    weft_monitor_catch_up(&shm(state)->monitor);
    return weft_monitor_check(&shm(state)->monitor);
}

static weft_status abort_group(void *state, weft_status status)
{
    return weft_monitor_break(&shm(state)->monitor, status);
}

static void explain(void *state, weft_status status)
{
    weft_diagnose_self(shm(state)->monitor.names.node, status);
}

#define COMMON_OPS                                                            \
    .post = post, .exchange = exchange, .finalize = finalize, .check = check, \
    .abort = abort_group, .explain = explain

/* ---- One host */

static weft_status shm_run(void *state, const weft_call *call)
{
    return weft_shm_run(&shm(state)->rounds, call);
}

static weft_status shm_produce(void *state, const weft_call *call, const weft_producer *producer)
{
    return weft_shm_run_producer(&shm(state)->rounds, call, producer);
}

static bool shm_try_refuse(void *state, const weft_call *call)
{
    return weft_shm_try_refuse(&shm(state)->rounds, call);
}

static bool shm_arrive(void *state, weft_call_kind kind, uint64_t sequence)
{
    return weft_local_monitor_arrive(&shm(state)->monitor.local, kind, sequence);
}

static void shm_progress(void *state)
{
    weft_p2p_poll(&shm(state)->p2p);
}

static const char *shm_exit_reason(void *state, int rank)
{
    const weft_local_monitor *local = &shm(state)->monitor.local;

    if (!weft_local_monitor_is_gone(local, rank))
        return NULL;
    return local->control->members[rank].state == WEFT_DEPARTED ? WEFT_DESTROYED : WEFT_DIED;
}

static uint64_t shm_process_of(void *state, int rank)
{
    return shm(state)->monitor.local.control->members[rank].process;
}

const weft_backend weft_backend_shm = {
    .name = "shm",
    COMMON_OPS,
    .run = shm_run,
    .produce = shm_produce,
    .try_refuse = shm_try_refuse,
    .arrive = shm_arrive,
    .progress = shm_progress,
    .exit_reason = shm_exit_reason,
    .process_of = shm_process_of,
    .leave = weft_shm_leave,
    .close = weft_shm_close,
};

/* ---- Across hosts */

static weft_status hosts_run(void *state, const weft_call *call)
{
    return weft_hier_run(&hosts(state)->hier, call);
}

static bool hosts_try_refuse(void *state, const weft_call *call)
{
    return weft_hier_try_refuse(&hosts(state)->hier, call);
}

static const char *hosts_exit_reason(void *state, int rank)
{
    return weft_remote_monitor_probe(shm(state)->monitor.remote, rank);
}

static uint64_t hosts_process_of(void *state, int rank)
{
    return hosts(state)->infos[rank].process;
}

static int hosts_host_of(void *state, int rank)
{
    return hosts(state)->hier.topology.host_of[rank];
}

static void hosts_count_network(void *state, uint64_t *messages, uint64_t *bytes)
{
    *messages = atomic_load(&shm(state)->p2p.net.fragments.messages);
    *bytes = atomic_load(&shm(state)->p2p.net.fragments.bytes);
}

#define HOSTS_OPS                                                                                  \
    COMMON_OPS, .run = hosts_run, .try_refuse = hosts_try_refuse,                                  \
        .exit_reason = hosts_exit_reason, .process_of = hosts_process_of,                          \
        .host_of = hosts_host_of, .count_network = hosts_count_network, .leave = weft_hosts_leave, \
        .close = weft_hosts_close

const weft_backend weft_backend_hosts = {.name = "hosts", HOSTS_OPS};
const weft_backend weft_backend_ucx = {.name = "ucx", HOSTS_OPS};

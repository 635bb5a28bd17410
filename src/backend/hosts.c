/* The table of the two back ends. */
#include "backend/hosts.h"

#include "coll/hier/collectives.h"

#include <string.h>

weft_status weft_hosts_run(void *state, const weft_call *call)
{
    weft_net *net = state;

    weft_net_enter(net, call);
    if (atomic_load(&net->leaving))
        weft_hosts_break_if_running(net);
    weft_status status = weft_sentinel_check(net->sentinel);
    if (status == WEFT_OK && call->kind == WEFT_CALL_REFUSED)
        weft_net_refuse(net, call, true);
    else if (status == WEFT_OK)
        status = weft_net_settle(net, weft_net_collective(net, call));
    weft_net_exit(net);
    return status;
}

static bool hosts_try_refuse(void *state, const weft_call *call)
{
    weft_net *net = state;

    weft_net_enter(net, call);
    const bool refused = weft_net_refuse(net, call, false);
    weft_net_exit(net);
    return refused;
}

static void hosts_post(void *state, weft_batch *batch)
{
    weft_net *net = state;
    const bool asynchronous = batch->on_done != NULL;

    if (batch->channel == WEFT_CHANNEL_USER)
        weft_net_note_call(net, batch->kind, 0);
    pthread_mutex_lock(&net->lock);
    weft_office_post(&net->office, batch, weft_net_check(net));
    weft_net_advance(net);
    const bool needs_porter = asynchronous && net->office.batches;
    pthread_mutex_unlock(&net->lock);
    if (needs_porter)
        weft_net_wake(net);
}

typedef struct batch_wait {
    weft_net *net;
    weft_batch *batch;
} batch_wait;

static bool is_batch_done(void *context)
{
    return atomic_load(&((batch_wait *)context)->batch->done);
}

static void watch_batches(void *context)
{
    weft_net_watch_batches(((batch_wait *)context)->net);
}

static weft_status hosts_exchange(void *state, weft_batch *batch, void (*started)(void *),
                                  void *context)
{
    weft_net *net = state;

    hosts_post(net, batch);
    started(context);
    weft_status status = weft_net_wait(
        net, &(weft_net_waiter){is_batch_done, watch_batches, &(batch_wait){net, batch}});
    if (status == WEFT_OK)
        return weft_error_raise(&batch->error);

    /* Interrupted. The buffers go back to the caller, so the batch cannot stay. */
    pthread_mutex_lock(&net->lock);
    if (!atomic_load(&batch->done))
        status = weft_net_abandon(net, batch, status);
    pthread_mutex_unlock(&net->lock);
    return weft_net_settle(net, status);
}

static weft_status hosts_check(void *state)
{
    weft_net *net = state;

    weft_net_catch_up(net);
    return weft_sentinel_check(net->sentinel);
}

static weft_status hosts_abort(void *state, weft_status status)
{
    return weft_sentinel_break(((weft_net *)state)->sentinel, status);
}

static bool hosts_is_gone(void *state, int rank)
{
    return weft_sentinel_is_gone(((weft_net *)state)->sentinel, rank);
}

static bool hosts_has_destroyed(void *state, int rank)
{
    const char *fate = weft_sentinel_fate(((weft_net *)state)->sentinel, rank);
    return fate && strcmp(fate, WEFT_DESTROYED) == 0;
}

static uint64_t hosts_process_of(void *state, int rank)
{
    return ((const weft_net *)state)->cards[rank].process;
}

static void hosts_explain(void *state, weft_status status)
{
    weft_blame_self(weft_sentinel_node(((weft_net *)state)->sentinel), status);
}

static int hosts_host_of(void *state, int rank)
{
    return ((const weft_net *)state)->map.host_of[rank];
}

static void hosts_count_network(void *state, uint64_t *messages, uint64_t *bytes)
{
    const weft_net *net = state;

    *messages = atomic_load(&net->depot.messages);
    *bytes = atomic_load(&net->depot.bytes);
}

#define FUNCTIONS                                                                             \
    .run = weft_hosts_run, .try_refuse = hosts_try_refuse, .post = hosts_post,                \
    .exchange = hosts_exchange, .check = hosts_check, .abort = hosts_abort,                   \
    .is_gone = hosts_is_gone, .has_destroyed = hosts_has_destroyed, .host_of = hosts_host_of, \
    .process_of = hosts_process_of, .explain = hosts_explain,                                 \
    .count_network = hosts_count_network, .finalize = weft_hosts_finalize,                    \
    .leave = weft_hosts_leave, .close = weft_hosts_close

const weft_backend weft_backend_hosts = {.name = "hosts", FUNCTIONS};
const weft_backend weft_backend_ucx = {.name = "ucx", FUNCTIONS};

#include "coll/hier/collectives.h"

#include "backend/shm.h"

#include <weft/memory.h>

weft_status weft_host_step(weft_net *net, weft_call step)
{
    step.sequence = net->turn.call->sequence;
    step.timeout_ms = net->turn.call->timeout_ms;
    step.awaited = net->turn.call->awaited;
    return weft_backend_shm.run(net->shm, &step);
}

void weft_turn_post(weft_net *net, weft_parcel *parcels, size_t receives, size_t count)
{
    pthread_mutex_lock(&net->lock);
    for (size_t i = 0; i < count; i++) {
        parcels[i].label.stream = net->turn.number;
        parcels[i].call_kind = net->turn.call->kind;
        (i < receives ? weft_depot_receive : weft_depot_send)(&net->depot, &parcels[i]);
    }
    weft_net_advance(net);
    pthread_mutex_unlock(&net->lock);
}

static void begin_turn(weft_net *net)
{
    pthread_mutex_lock(&net->lock);
    weft_depot_begin_turn(&net->depot, ++net->turn.number);
    pthread_mutex_unlock(&net->lock);
}

/* `refusal` is "<operation>: <reason>". */
static void announce_refusal(weft_net *net, const char *refusal)
{
    weft_text words = weft_rank_name(net->job_ranks, net->rank);

    weft_text_add(&words, " refused %s", refusal);
    weft_records_refuse(net, words.chars, 0);
}

bool weft_net_refuse(weft_net *net, const weft_call *call, bool may_wait)
{
    if (net->neighbours > 1 && may_wait)
        weft_backend_shm.run(net->shm, call);
    else if (net->neighbours > 1 && !weft_backend_shm.try_refuse(net->shm, call))
        return false;
    begin_turn(net);
    announce_refusal(net, call->refusal);
    return true;
}

/* Each host allocates for its own ranks, and a second turn makes that fail on all or on none. */
static weft_status allocate(weft_net *net, const weft_call *call)
{
    weft_error failure;
    bool is_done;

    weft_error_keep(&failure, weft_host_step(net, *call));
    begin_turn(net);
    if (failure.status != WEFT_OK) {
        if (failure.status == WEFT_ERR_REFUSED) /* by a neighbour, whom the message names */
            weft_records_refuse(net, failure.message, 0);
        else
            announce_refusal(net, failure.message);
        return weft_error_raise(&failure);
    }
    weft_error_keep(&failure, weft_records_exchange(net, call, &is_done));
    if (failure.status != WEFT_OK) {
        weft_free(*call->allocated);
        *call->allocated = NULL;
    }
    return weft_error_raise(&failure);
}

weft_status weft_net_collective(weft_net *net, const weft_call *call)
{
    bool is_done;

    begin_turn(net);
    const weft_status status = weft_records_exchange(net, call, &is_done);
    if (status == WEFT_ERR_MISMATCH && weft_backend_shm.check(net->shm) == WEFT_OK &&
        !weft_sentinel_is_broken(net->sentinel))
        return weft_discord_explain(net, call);
    WEFT_TRY(status);
    if (call->kind == WEFT_CALL_ALLOC)
        return allocate(net, call);
    return is_done ? WEFT_OK : weft_bulk_move(net, call);
}

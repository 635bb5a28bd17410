#include "coll/hier/collectives.h"

#include "backend/shm.h"

#include <weft/memory.h>

weft_status weft_local_step(weft_hier_group *hier, weft_call step)
{
    step.sequence = hier->turn.call->sequence;
    step.timeout_ms = hier->turn.call->timeout_ms;
    step.awaited = hier->turn.call->awaited;
    return weft_backend_shm.run(hier->shm, &step);
}

void weft_turn_post(weft_hier_group *hier, weft_fragment *fragments, size_t receives, size_t count)
{
    pthread_mutex_lock(&hier->lock);
    for (size_t i = 0; i < count; i++) {
        fragments[i].label.stream = hier->turn.number;
        fragments[i].call_kind = hier->turn.call->kind;
        (i < receives ? weft_depot_receive : weft_depot_send)(&hier->depot, &fragments[i]);
    }
    weft_net_advance(hier);
    pthread_mutex_unlock(&hier->lock);
}

static void begin_turn(weft_hier_group *hier)
{
    pthread_mutex_lock(&hier->lock);
    weft_depot_begin_turn(&hier->depot, ++hier->turn.number);
    pthread_mutex_unlock(&hier->lock);
}

/* `refusal` is "<operation>: <reason>". */
static void announce_refusal(weft_hier_group *hier, const char *refusal)
{
    weft_text text = weft_rank_name(hier->job_ranks, hier->rank);

    weft_text_add(&text, " refused %s", refusal);
    weft_header_exchange_refuse(hier, text.chars, 0);
}

bool weft_net_refuse(weft_hier_group *hier, const weft_call *call, bool may_wait)
{
    if (hier->local_size > 1 && may_wait)
        weft_backend_shm.run(hier->shm, call);
    else if (hier->local_size > 1 && !weft_backend_shm.try_refuse(hier->shm, call))
        return false;
    begin_turn(hier);
    announce_refusal(hier, call->refusal);
    return true;
}

/* Each host allocates for its own ranks, and a second turn makes that fail on all or on none. */
static weft_status allocate(weft_hier_group *hier, const weft_call *call)
{
    weft_error failure;
    bool is_done;

    weft_error_keep(&failure, weft_local_step(hier, *call));
    begin_turn(hier);
    if (failure.status != WEFT_OK) {
        if (failure.status == WEFT_ERR_REFUSED) /* by a neighbour, whom the message names */
            weft_header_exchange_refuse(hier, failure.message, 0);
        else
            announce_refusal(hier, failure.message);
        return weft_error_raise(&failure);
    }
    weft_error_keep(&failure, weft_header_exchange(hier, call, &is_done));
    if (failure.status != WEFT_OK) {
        weft_free(*call->allocated);
        *call->allocated = NULL;
    }
    return weft_error_raise(&failure);
}

weft_status weft_net_collective(weft_hier_group *hier, const weft_call *call)
{
    bool is_done;

    begin_turn(hier);
    const weft_status status = weft_header_exchange(hier, call, &is_done);
    if (status == WEFT_ERR_MISMATCH && weft_backend_shm.check(hier->shm) == WEFT_OK &&
        !weft_remote_monitor_is_broken(hier->monitor))
        return weft_discord_explain(hier, call);
    WEFT_TRY(status);
    if (call->kind == WEFT_CALL_ALLOC)
        return allocate(hier, call);
    return is_done ? WEFT_OK : weft_large_run(hier, call);
}

#include "backend/shm.h"

#include "base/inlining.h"
#include "bootstrap/local_join.h"
#include "coll/shm/alloc.h"
#include "coll/shm/collectives.h"
#include "coll/shm/produce.h"
#include "p2p/progress.h"

#include <stdlib.h>

typedef struct shm {
    weft_peers peers;
    weft_courier courier;
    weft_board board;
    weft_node node;
} shm;

static void notice_crowding(const weft_peers *peers)
{
    const weft_member *members = peers->commons->members;
    weft_crowd crowd = {&members[peers->rank].cpus};

    for (int rank = 0; rank < peers->size; rank++)
        weft_crowd_add(&crowd, &members[rank].cpus);
    weft_crowd_adapt(&crowd);
}

weft_status weft_shm_open(const weft_roster *roster, weft_membership *membership)
{
    shm *self = roster->failure.status == WEFT_OK ? weft_calloc(sizeof *self, "a group") : NULL;
    if (!self) {
        weft_roster failed = *roster;
        if (failed.failure.status == WEFT_OK)
            weft_error_keep(&failed.failure, WEFT_ERR_RESOURCE);
        return weft_meet(
            &failed,
            &(weft_peers){.rank = roster->rank, .size = roster->size, .node = roster->start_up});
    }

    self->peers = (weft_peers){.rank = roster->rank,
                               .size = roster->size,
                               .job_ranks = roster->job_ranks,
                               .whole = roster->whole,
                               .node = roster->start_up};
    weft_status status = weft_meet(roster, &self->peers);
    if (status == WEFT_OK)
        status = weft_courier_open(&self->courier, &self->peers);
    if (status != WEFT_OK) {
        if (self->peers.commons && self->peers.commons->has_turned_away)
            weft_report_turned_away(status);
        weft_peers_depart(&self->peers);
        free(self);
        return status;
    }
    weft_peers_add_node(&self->peers, &self->node, roster);
    weft_board_open(&self->board, &self->peers, roster->kernels);
    notice_crowding(&self->peers);
    *membership = (weft_membership){&weft_backend_shm, self, self->peers.segment->inode,
                                    self->peers.commons->secret};
    return WEFT_OK;
}

WEFT_FAST_PATH static weft_status shm_run(void *state, const weft_call *call)
{
    weft_board *board = &((shm *)state)->board;

    WEFT_TRY(weft_board_begin(board, call));
    if (call->kind == WEFT_CALL_REFUSED) {
        weft_board_refuse(board, call->refusal);
        return WEFT_OK;
    }
    if (call->on_gpu)
        return weft_board_exchange(board);
    return call->kind == WEFT_CALL_ALLOC ? weft_shm_alloc(board, call)
                                         : weft_shm_collective(board, call);
}

static weft_status shm_produce(void *state, const weft_call *call, const weft_producer *producer)
{
    return weft_shm_produce(&((shm *)state)->board, call, producer);
}

static bool shm_try_refuse(void *state, const weft_call *call)
{
    return weft_board_is_settled(&((shm *)state)->board) && shm_run(state, call) == WEFT_OK;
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
    return weft_peers_check(&((shm *)state)->peers);
}

static weft_status shm_abort(void *state, weft_status status)
{
    return weft_peers_break(&((shm *)state)->peers, status);
}

static bool shm_has_destroyed(void *state, int rank)
{
    return weft_peers_has_departed(&((shm *)state)->peers, rank);
}

static bool shm_is_gone(void *state, int rank)
{
    return weft_peers_is_gone(&((shm *)state)->peers, rank);
}

static uint64_t shm_process_of(void *state, int rank)
{
    return ((shm *)state)->peers.commons->members[rank].process;
}

static void shm_explain(void *state, weft_status status)
{
    weft_blame_self(&((shm *)state)->node, status);
}

static weft_status shm_finalize(void *state, uint64_t deadline, uint64_t timeout_ms)
{
    (void)timeout_ms;
    return weft_courier_finalize(&((shm *)state)->courier, deadline);
}

void weft_shm_set_closing(void *state)
{
    const weft_peers *peers = &((shm *)state)->peers;
    peers->commons->members[peers->rank].is_closing = true;
}

static void shm_leave(void *state)
{
    shm *self = state;

    atomic_store(&self->peers.leaving, true);
    weft_bell_ring(&self->peers.commons->bell);
    weft_courier_stop(&self->courier);
}

static void shm_close(void *state)
{
    shm *self = state;

    weft_alloc_disown(&self->board);
    weft_courier_close(&self->courier);
    weft_node_remove(&self->node);
    weft_peers_depart(&self->peers);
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

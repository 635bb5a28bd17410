/* Making a group's communicators: one of all ranks at the first collective, and one for a pair of
 * ranks at their first transfer. The hosts use messages here and no collective, because the ranks'
 * first calls may differ. */
#include "offload/failure.h"
#include "offload/watchdog.h"

#include <stdlib.h>

#define CONNECTING "connecting the devices"

static weft_p2p_op message(weft_p2p_kind direction, int peer, int tag, const void *data,
                           size_t bytes)
{
    return (weft_p2p_op){direction, {(void *)data, bytes, WEFT_BYTES, NULL}, peer, tag};
}

static weft_status transfer(weft_group *group, weft_p2p_kind direction, int peer, int tag,
                            void *data, size_t bytes)
{
    const weft_p2p_op op = message(direction, peer, tag, data, bytes);
    weft_work *work;

    WEFT_TRY(weft_group_post_control(group, WEFT_CALL_CONNECT_GPU, &op, 1, &work));
    return weft_group_await(group, CONNECTING, work);
}

static weft_status check_version(const weft_gpu *gpu, int own, int peer, int peers)
{
    const weft_group *group = gpu->group;
    const bool is_first = group->rank < peer;

    if (own == peers)
        return WEFT_OK;
    return group->backend->abort(
        group->state,
        weft_fail(WEFT_ERR_MISMATCH, "the ranks differ in %s's version: %s has %s, %s has %s",
                  gpu->ccl->name, weft_group_name(group, is_first ? group->rank : peer).chars,
                  gpu->ccl->version_text(is_first ? own : peers).chars,
                  weft_group_name(group, is_first ? peer : group->rank).chars,
                  gpu->ccl->version_text(is_first ? peers : own).chars));
}

static weft_status make_id(const weft_gpu *gpu, void *id)
{
    const weft_device_stream on = {gpu->ccl->device, gpu->device};
    return WEFT_ENTERED(
        on, gpu->ccl->get_unique_id(gpu->device, id, weft_group_call_timeout(gpu->group)));
}

/* Connecting ahead of time must not wait for ranks that only send and receive. So each rank tells
 * rank 0 whether its first call connects, and rank 0 tells every rank whether all do. */
static weft_status send_first_call(weft_group *group, bool connects)
{
    static const bool answers[] = {false, true};
    const int first = group->rank == 0, end = group->rank == 0 ? group->size : 1;

    for (int peer = first; peer < end; peer++) {
        const weft_p2p_op op =
            message(WEFT_SEND, peer, WEFT_TAG_FIRST_CALL, &answers[connects], sizeof *answers);
        weft_work *work;
        if (group->backend->exit_reason(group->state, peer))
            continue;
        WEFT_TRY(weft_group_post_control(group, WEFT_CALL_CONNECT_GPU, &op, 1, &work));
        weft_work_release(work);
    }
    return WEFT_OK;
}

weft_status weft_gpu_begin_transfers(weft_gpu *gpu)
{
    return atomic_exchange(&gpu->has_first_call, true) ? WEFT_OK
                                                       : send_first_call(gpu->group, false);
}

static weft_status begin_by_connecting(weft_group *group, bool *all_do)
{
    if (group->rank != 0) {
        WEFT_TRY(send_first_call(group, true));
        return transfer(group, WEFT_RECV, 0, WEFT_TAG_FIRST_CALL, all_do, sizeof *all_do);
    }
    *all_do = true;
    for (int peer = 1; peer < group->size && *all_do; peer++)
        WEFT_TRY(transfer(group, WEFT_RECV, peer, WEFT_TAG_FIRST_CALL, all_do, sizeof *all_do));
    return send_first_call(group, *all_do);
}

/* Rank 0 sends the id once all ranks have arrived, so the library never waits for a busy rank. */
static weft_status share_id(const weft_gpu *gpu, void *id)
{
    const size_t bytes = gpu->ccl->id_bytes;
    weft_group *group = gpu->group;
    int version;

    WEFT_TRY(gpu->ccl->load(&version));
    if (group->rank != 0) {
        WEFT_TRY(transfer(group, WEFT_SEND, 0, WEFT_TAG_CONNECT, &version, sizeof version));
        return transfer(group, WEFT_RECV, 0, WEFT_TAG_CONNECT, id, bytes);
    }
    for (int peer = 1; peer < group->size; peer++) {
        int peers = 0;
        WEFT_TRY(transfer(group, WEFT_RECV, peer, WEFT_TAG_CONNECT, &peers, sizeof peers));
        WEFT_TRY(check_version(gpu, version, peer, peers));
    }
    WEFT_TRY(make_id(gpu, id));
    for (int peer = 1; peer < group->size; peer++)
        WEFT_TRY(transfer(group, WEFT_SEND, peer, WEFT_TAG_CONNECT, id, bytes));
    return WEFT_OK;
}

static weft_status connect_all(weft_gpu *gpu, bool is_needed)
{
    weft_group *group = gpu->group;
    weft_communicator *communicator;

    WEFT_TRY(group->backend->check(group->state));
    if (!atomic_exchange(&gpu->has_first_call, true))
        WEFT_TRY(begin_by_connecting(group, &gpu->began_together));
    if (!is_needed && !gpu->began_together)
        return WEFT_OK;
    void *id = weft_calloc(gpu->ccl->id_bytes, "a communicator's id");
    weft_status status = id ? share_id(gpu, id) : WEFT_ERR_RESOURCE;
    if (status == WEFT_OK)
        status = weft_gpu_watchdog_add(gpu, (weft_ccl_comm){group->rank, group->size, gpu->device},
                                       id, &communicator);
    free(id);
    WEFT_TRY(status);
    WEFT_TRY(weft_communicator_await(communicator, weft_group_call_timeout(group)));
    atomic_store(&gpu->collectives, communicator);
    return WEFT_OK;
}

weft_status weft_gpu_connect(weft_gpu *gpu, bool is_needed)
{
    if (atomic_load(&gpu->collectives))
        return WEFT_OK;
    weft_status status = weft_gpu_lock(&gpu->connecting);
    if (status != WEFT_OK)
        return weft_group_fail_call(gpu->group, CONNECTING, status);
    /* Break the group under the lock, so that the next thread does not try again. */
    if (!atomic_load(&gpu->collectives) && (status = connect_all(gpu, is_needed)) != WEFT_OK)
        status = weft_group_fail_call(gpu->group, CONNECTING, status);
    pthread_mutex_unlock(&gpu->connecting);
    return status;
}

/* ---- A pair. Its lower rank says that it has arrived, the higher asks for the id, and the lower
 * makes and sends it. Asking commits the higher rank, and answering commits the lower. So a
 * committed rank waits only for a lower rank that has arrived, and no cycle of waits forms. */

static weft_p2p_op pair_message(weft_p2p_kind direction, int index, const void *data, size_t bytes)
{
    return message(direction, weft_peer_of_pair(index), WEFT_TAG_PAIR + index % 2, data, bytes);
}

static weft_status post(weft_gpu *gpu, weft_pair *pair, const weft_p2p_op *ops, size_t count)
{
    weft_work_release(pair->exchange);
    pair->exchange = NULL;
    WEFT_TRY(
        weft_group_post_control(gpu->group, WEFT_CALL_CONNECT_PAIR, ops, count, &pair->exchange));
    atomic_store(&pair->exchange->awaited, true);
    return WEFT_OK;
}

static weft_status arrive(weft_gpu *gpu, int index, bool is_higher)
{
    weft_pair *pair = &gpu->pairs[index];
    const weft_p2p_op ops[] = {
        pair_message(WEFT_RECV, index, &pair->peers_version, sizeof pair->peers_version),
        pair_message(WEFT_SEND, index, &pair->version, sizeof pair->version)};

    WEFT_TRY(gpu->ccl->load(&pair->version));
    if (!pair->id && !(pair->id = weft_calloc(gpu->ccl->id_bytes, "a communicator's id")))
        return WEFT_ERR_RESOURCE;
    return post(gpu, pair, ops, is_higher ? 1 : 2);
}

static weft_status commit(weft_gpu *gpu, int index, bool is_higher)
{
    weft_pair *pair = &gpu->pairs[index];
    const weft_p2p_op ops[] = {
        pair_message(is_higher ? WEFT_RECV : WEFT_SEND, index, pair->id, gpu->ccl->id_bytes),
        pair_message(WEFT_SEND, index, &pair->version, sizeof pair->version)};

    WEFT_TRY(check_version(gpu, pair->version, weft_peer_of_pair(index), pair->peers_version));
    if (!is_higher)
        WEFT_TRY(make_id(gpu, pair->id));
    pair->is_committed = true;
    return post(gpu, pair, ops, is_higher ? 2 : 1);
}

weft_status weft_gpu_connect_pair(weft_gpu *gpu, int index, bool may_commit)
{
    weft_pair *pair = &gpu->pairs[index];
    const bool is_higher = gpu->group->rank > weft_peer_of_pair(index);
    const weft_ccl_comm comm = {is_higher, 2, gpu->device, .is_pair = true};
    weft_communicator *communicator;

    if (!pair->exchange)
        WEFT_TRY(arrive(gpu, index, is_higher));
    if (!weft_work_done(pair->exchange))
        return WEFT_OK;
    WEFT_TRY(weft_error_raise(&pair->exchange->error));
    if (!pair->is_committed)
        return may_commit ? commit(gpu, index, is_higher) : WEFT_OK;
    WEFT_TRY(weft_gpu_watchdog_add(gpu, comm, pair->id, &communicator));
    atomic_store(&pair->communicator, communicator);
    return WEFT_OK;
}

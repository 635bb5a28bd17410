#include "group/gpu.h"

#include "base/settings.h"
#include "group/order.h"

#include <weft/gpu.h>

#include <stdlib.h>

#define CONNECTING "connecting the GPUs"

/* The host learns late what a GPU has done, so leaving gives calls this long to end. */
enum { LANDING_MS = 1000 };

weft_status weft_nccl_version(int *version)
{
    if (!version)
        return weft_fail(WEFT_ERR_INVALID, "nccl_version: version is NULL");
    return weft_in("nccl_version", weft_nccl.load(version));
}

static weft_status create(int device, weft_gpu **gpu)
{
    bool compare_first = false;

    WEFT_TRY(weft_setting_flag("WEFT_COMPARE_FIRST", &compare_first));
    if (!(*gpu = weft_calloc(sizeof **gpu, "a group's GPU")))
        return WEFT_ERR_RESOURCE;
    **gpu = (weft_gpu){.device = device,
                       .compare_first = compare_first,
                       .lanes = {{PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP},
                                 {PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP}},
                       .connecting = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP};
    return WEFT_OK;
}

weft_status weft_gpu_bind(weft_group *group, int device, weft_gpu **gpu)
{
    weft_gpu *none = NULL;

    if (!(*gpu = atomic_load(&group->gpu))) {
        WEFT_TRY(create(device, gpu));
        if (!atomic_compare_exchange_strong(&group->gpu, &none, *gpu)) {
            free(*gpu); /* another thread was first */
            *gpu = none;
        }
    }
    if ((*gpu)->device != device)
        return weft_fail(WEFT_ERR_INVALID,
                         "device is %d, but this rank already uses GPU %d in the group", device,
                         (*gpu)->device);
    return WEFT_OK;
}

weft_status weft_gpu_lock(pthread_mutex_t *lock)
{
    if (pthread_mutex_lock(lock) == 0)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_ABORTED,
                     "a signal handler called it in the middle of another call of the group");
}

weft_status weft_gpu_give_up(weft_group *group, const char *operation, weft_status status)
{
    return status == WEFT_ERR_INTERRUPTED ? weft_group_interrupt(group, operation)
                                          : weft_group_break(group, operation, status);
}

/* ---- Connecting. It uses messages and no collective, since the ranks' first calls may differ. */

static weft_status transfer(weft_group *group, weft_p2p_kind direction, int peer, void *data,
                            size_t bytes)
{
    const weft_p2p_op op = {direction, {data, bytes, WEFT_BYTES, NULL}, peer, WEFT_TAG_CONNECT};
    weft_work *work;

    WEFT_TRY(weft_group_tell(group, WEFT_CALL_CONNECT_GPU, &op, 1, &work));
    return weft_group_await(group, CONNECTING, work);
}

static weft_status mismatch_of_versions(weft_group *group, int own, int rank, int other)
{
    return group->backend->abort(
        group->state,
        weft_fail(WEFT_ERR_MISMATCH,
                  "the ranks differ in NCCL's version: %s has %d.%d.%d, %s has %d.%d.%d",
                  weft_group_name(group, 0).chars, own / 10000, own / 100 % 100, own % 100,
                  weft_group_name(group, rank).chars, other / 10000, other / 100 % 100,
                  other % 100));
}

/* Nobody gets the ids until all have come, so that NCCL never waits for a rank that is busy. */
static weft_status share_ids(weft_group *group, int device, weft_communicator_id *ids)
{
    const size_t bytes = WEFT_STREAM_ROLES * sizeof *ids;
    int version;

    WEFT_TRY(weft_nccl.load(&version));
    if (group->rank != 0) {
        WEFT_TRY(transfer(group, WEFT_SEND, 0, &version, sizeof version));
        return transfer(group, WEFT_RECV, 0, ids, bytes);
    }
    for (int peer = 1, theirs; peer < group->size; peer++) {
        WEFT_TRY(transfer(group, WEFT_RECV, peer, &theirs, sizeof theirs));
        if (theirs != version)
            return mismatch_of_versions(group, version, peer, theirs);
    }
    for (int role = 0; role < WEFT_STREAM_ROLES; role++)
        WEFT_TRY(weft_nccl.make_id(device, &ids[role]));
    for (int peer = 1; peer < group->size; peer++)
        WEFT_TRY(transfer(group, WEFT_SEND, peer, ids, bytes));
    return WEFT_OK;
}

static weft_status open_lanes(weft_group *group, weft_gpu *gpu)
{
    weft_communicator_id ids[WEFT_STREAM_ROLES];

    WEFT_TRY(group->backend->check(group->state));
    WEFT_TRY(share_ids(group, gpu->device, ids));
    for (int role = 0; role < WEFT_STREAM_ROLES; role++) {
        const weft_communicator_setup setup = {group->rank, group->size,    gpu->device,
                                               ids[role],   group->backend, group->state};
        weft_communicator *made = NULL;
        const weft_status status = weft_nccl.open(&setup, weft_group_call_timeout(group), &made);
        atomic_store(&gpu->lanes[role].communicator, made);
        WEFT_TRY(status);
    }
    atomic_store(&gpu->connected, true);
    return WEFT_OK;
}

weft_status weft_gpu_connect(weft_group *group)
{
    weft_gpu *gpu = atomic_load(&group->gpu);

    if (atomic_load(&gpu->connected))
        return WEFT_OK;
    weft_status status = weft_gpu_lock(&gpu->connecting);
    if (status != WEFT_OK)
        return weft_gpu_give_up(group, CONNECTING, status);
    /* The group is broken before the next thread can try again. */
    if (!atomic_load(&gpu->connected) && (status = open_lanes(group, gpu)) != WEFT_OK)
        status = weft_gpu_give_up(group, CONNECTING, status);
    pthread_mutex_unlock(&gpu->connecting);
    if (status == WEFT_ERR_TIMEOUT)
        weft_describe("%s; all ranks must take part in a group's first call on a GPU",
                      weft_last_error());
    return status;
}

static weft_status prepare(weft_group *group, int device)
{
    weft_gpu *gpu;
    int version;

    if (device < 0)
        return weft_fail(WEFT_ERR_INVALID, "device is %d, but must be a GPU's", device);
    WEFT_TRY(weft_cuda.open(device));
    WEFT_TRY(weft_nccl.load(&version));
    return weft_gpu_bind(group, device, &gpu);
}

weft_status weft_group_connect_gpu(weft_group *group, int device)
{
    WEFT_TRY(weft_group_check(group, "group_connect_gpu"));
    WEFT_TRY(weft_in("group_connect_gpu", prepare(group, device)));
    return weft_gpu_connect(group);
}

/* ---- Leaving */

static weft_poll poll_landed(void *gpu)
{
    return atomic_load(&((weft_gpu *)gpu)->in_flight) == 0 ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

void weft_gpu_leave(weft_group *group)
{
    weft_gpu *gpu = atomic_load(&group->gpu);
    const weft_waiter landing = {
        .poll = poll_landed, .context = gpu, .timeout_ms = LANDING_MS, .uninterruptible = true};

    if (!gpu)
        return;
    if (weft_wait(&landing) != WEFT_OK)
        group->backend->abort(group->state,
                              weft_fail(WEFT_ERR_PEER_LOST,
                                        "%s destroyed its group during a call on its GPU",
                                        weft_group_name(group, group->rank).chars));
    for (weft_lane *lane = gpu->lanes; lane < gpu->lanes + WEFT_STREAM_ROLES; lane++)
        if (atomic_load(&lane->communicator))
            weft_nccl.leave(atomic_load(&lane->communicator));
}

void weft_gpu_close(weft_group *group)
{
    weft_gpu *gpu = atomic_load(&group->gpu);

    for (int role = 0; gpu && role < WEFT_STREAM_ROLES; role++)
        if (atomic_load(&gpu->lanes[role].communicator))
            weft_nccl.close(atomic_load(&gpu->lanes[role].communicator));
    free(gpu);
}

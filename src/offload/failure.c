#include "offload/failure.h"

#include <inttypes.h>
#include <string.h>

enum {
    PEER_CHECK_MS = 50,
    /* A rank may exit when its own part is done, a little before the others finish theirs. */
    EXIT_GRACE_MS = 1000,
};

weft_status weft_gpu_lock(pthread_mutex_t *lock)
{
    if (pthread_mutex_lock(lock) == 0)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_ABORTED,
                     "a signal handler called it in the middle of another call of the group");
}

void weft_gpu_record_failure(weft_gpu *gpu, weft_status status)
{
    pthread_mutex_lock(&gpu->lock);
    if (gpu->failure.status == WEFT_OK)
        weft_error_keep(&gpu->failure, status);
    pthread_mutex_unlock(&gpu->lock);
}

static weft_text name_of(const weft_op_info *call, bool is_replay)
{
    const char *prefix = is_replay ? "a replay of " : "";
    return call->sequence > 0
               ? weft_format("%s%s #%" PRIu64, prefix, call->operation, call->sequence)
               : weft_format("%s%s", prefix, call->operation);
}

/* Watching a rank on another host takes a connection. So in a large group's collective a rank
 * watches only the ranks 1, 2, 4, ... places on, to which it has one anyway. */
static bool watches(const weft_group *group, const weft_op_info *call, int rank)
{
    const int distance = (rank - group->rank + group->size) % group->size;

    return distance != 0 && weft_op_needs_rank(call, rank) &&
           (call->peers || group->size <= WEFT_FEW_RANKS || (distance & (distance - 1)) == 0);
}

/* A rank that destroys its group has done its part of every call, but not of every replay. */
static int find_lost(const weft_group *group, const weft_op_info *call, bool is_replay)
{
    for (int rank = 0; rank < group->size; rank++) {
        const char *reason =
            watches(group, call, rank) ? group->backend->exit_reason(group->state, rank) : NULL;
        if (reason && (is_replay || strcmp(reason, WEFT_DESTROYED) != 0))
            return rank;
    }
    return -1;
}

weft_status weft_gpu_check_peers(const weft_gpu *gpu, const weft_op_info *call, bool is_replay,
                                 weft_peer_watch *watch)
{
    const weft_group *group = gpu->group;
    const uint64_t now = weft_now();

    if (watch->next_check == 0)
        watch->next_check = weft_after(now, PEER_CHECK_MS);
    if (now < watch->next_check)
        return WEFT_OK;
    const int lost = find_lost(group, call, is_replay);
    watch->next_check = weft_after(now, lost < 0 ? PEER_CHECK_MS : EXIT_GRACE_MS);
    if (lost < 0 || !watch->misses_peer) {
        watch->misses_peer = lost >= 0;
        return WEFT_OK;
    }
    const char *reason = group->backend->exit_reason(group->state, lost);
    const bool destroyed = reason && strcmp(reason, WEFT_DESTROYED) == 0;
    return group->backend->abort(group->state,
                                 weft_fail(WEFT_ERR_PEER_LOST, "%s %s, but %s needed its %s in %s",
                                           weft_group_name(group, lost).chars,
                                           destroyed ? WEFT_DESTROYED : WEFT_DIED,
                                           weft_group_name(group, group->rank).chars,
                                           gpu->ccl->device->noun, name_of(call, is_replay).chars));
}

weft_text weft_gpu_devices(const weft_gpu *gpu)
{
    return weft_format("the %ss", gpu->ccl->device->noun);
}

weft_status weft_gpu_time_out(weft_group *group, const weft_op_info *call, bool is_replay,
                              const char *awaited, const char *detail)
{
    weft_describe("%s timed out in %s (its timeout is %g s), waiting for %s%s",
                  weft_group_name(group, group->rank).chars, name_of(call, is_replay).chars,
                  (double)call->timeout_ms / 1000, awaited, detail);
    return group->backend->abort(group->state, WEFT_ERR_TIMEOUT);
}

weft_status weft_gpu_check_communicators(weft_gpu *gpu)
{
    bool is_ready;

    for (int i = 0; i < atomic_load(&gpu->communicator_count); i++)
        WEFT_TRY(weft_communicator_query(gpu->communicators[i], &is_ready));
    return gpu->group->backend->check(gpu->group->state);
}

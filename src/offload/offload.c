#include "offload/offload.h"

#include "base/settings.h"
#include "offload/failure.h"
#include "offload/watchdog.h"

/* The host learns late what a GPU has done, so a leaving rank gives its calls this long to end. */
enum { COMPLETION_MS = 1000 };

static weft_status create(weft_group *group, const weft_ccl_ops *ccl, int device, weft_gpu **made)
{
    bool compare_first = false;

    WEFT_TRY(weft_setting_flag("WEFT_COMPARE_FIRST", &compare_first));
    const size_t pairs = 2 * (size_t)group->size;
    weft_gpu *gpu =
        weft_calloc(sizeof *gpu + pairs * (sizeof(weft_pair) + sizeof(void *)), "a group's GPU");
    if (!gpu)
        return WEFT_ERR_RESOURCE;
    *gpu = (weft_gpu){.group = group,
                      .ccl = ccl,
                      .device = device,
                      .size = group->size,
                      .compare_first = compare_first,
                      .slots = {{PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP},
                                {PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP}},
                      .connecting = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP,
                      .references = 1,
                      .lock = PTHREAD_MUTEX_INITIALIZER,
                      .communicators = (weft_communicator **)(gpu->pairs + pairs)};

    weft_status status = weft_fences_open(&gpu->fences, ccl->device, device);
    if (status == WEFT_OK)
        status = weft_gpu_watchdog_start(gpu);
    if (status == WEFT_OK)
        *made = gpu;
    else
        weft_gpu_release(gpu);
    return status;
}

static weft_poll poll_unshared(void *gpu)
{
    return atomic_load(&((weft_gpu *)gpu)->references) == 1 ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

void weft_gpu_close(weft_gpu *gpu)
{
    weft_gpu_watchdog_finish(gpu);
    /* The last release uses the device, so it should not be the watchdog's, after this returns. */
    weft_wait(&(weft_waiter){.poll = poll_unshared,
                             .context = gpu,
                             .timeout_ms = WEFT_RELEASE_MS,
                             .uninterruptible = true});
    weft_gpu_release(gpu);
}

weft_status weft_gpu_bind(weft_group *group, const weft_ccl_ops *ccl, int device, weft_gpu **gpu)
{
    weft_gpu *none = NULL;

    if (!(*gpu = atomic_load(&group->gpu))) {
        WEFT_TRY(create(group, ccl, device, gpu));
        if (!atomic_compare_exchange_strong(&group->gpu, &none, *gpu)) {
            weft_gpu_close(*gpu); /* another thread was first */
            *gpu = none;
        }
    }
    if ((*gpu)->device != device)
        return weft_fail(WEFT_ERR_INVALID,
                         "device is %d, but this rank already uses %s %d in the group", device,
                         ccl->device->noun, (*gpu)->device);
    return WEFT_OK;
}

weft_status weft_gpu_finish(weft_group *group, uint64_t deadline)
{
    for (size_t i = WEFT_STREAM_ROLES; i < WEFT_COUNT_OF(group->streams); i++) {
        weft_stream *stream = atomic_load(&group->streams[i]);
        if (stream && !weft_stream_is_current(stream))
            WEFT_TRY(weft_stream_finish(stream, weft_timeout_until(deadline)));
    }
    return WEFT_OK;
}

static bool has_unfinished_calls(weft_gpu *gpu)
{
    return atomic_load(&gpu->unfinished_ops) > 0 || weft_fences_any_replay(&gpu->fences);
}

weft_status weft_gpu_check_calls(weft_group *group)
{
    weft_gpu *gpu = atomic_load(&group->gpu);

    if (!gpu)
        return WEFT_OK;
    if (has_unfinished_calls(gpu))
        weft_gpu_record_failure(gpu, group->backend->check(group->state));
    pthread_mutex_lock(&gpu->lock);
    const weft_status status = weft_error_raise(&gpu->failure);
    pthread_mutex_unlock(&gpu->lock);
    return status;
}

static weft_poll poll_completed(void *gpu)
{
    return has_unfinished_calls(gpu) ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

void weft_gpu_leave(weft_gpu *gpu)
{
    const weft_group *group = gpu->group;

    if (weft_wait(&(weft_waiter){.poll = poll_completed,
                                 .context = gpu,
                                 .timeout_ms = COMPLETION_MS,
                                 .uninterruptible = true}) != WEFT_OK)
        group->backend->abort(
            group->state,
            weft_fail(WEFT_ERR_PEER_LOST, "%s destroyed its group during a call on its %s",
                      weft_group_name(group, group->rank).chars, gpu->ccl->device->noun));
    weft_gpu_watchdog_stop(gpu);
}

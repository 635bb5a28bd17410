#include "offload/watchdog.h"

#include "base/process.h"
#include "offload/failure.h"

#include <stdlib.h>

/* The wait for the abort, which lasts while any graph with the communicator's calls is alive. */
enum { CLOSE_MS = 3000 };

/* Reports a replay that two watches have found running. `running` may be NULL. */
static void report_replay(weft_gpu *gpu, const weft_fence *running)
{
    const bool lasts = running && weft_now() - running->since >= WEFT_CLOCK_PERIOD;
    const uint64_t since = lasts ? running->since : 0;

    if (gpu->reported_replay != 0 && gpu->reported_replay != since)
        weft_group_report_end_wait(gpu->group->report, WEFT_IN_REPLAY);
    if (lasts)
        weft_group_report_wait(gpu->group->report, WEFT_IN_REPLAY, weft_op_hop(&running->call));
    gpu->reported_replay = since;
}

static weft_status watch(void *context)
{
    weft_gpu *gpu = context;

    report_replay(gpu, weft_fences_next_replay(&gpu->fences, NULL));
    WEFT_TRY(weft_gpu_check_communicators(gpu));
    for (weft_fence *fence = NULL; (fence = weft_fences_next_replay(&gpu->fences, fence));) {
        if (weft_now() >= weft_after(fence->since, fence->call.timeout_ms))
            return weft_gpu_time_out(gpu->group, &fence->call, true, weft_gpu_devices(gpu).chars,
                                     ": every rank must replay its graph");
        WEFT_TRY(weft_gpu_check_peers(gpu, &fence->call, true, &fence->watch));
    }
    return WEFT_OK;
}

static weft_poll poll_leaving(void *gpu)
{
    return weft_poll_flag(&((weft_gpu *)gpu)->is_leaving);
}

/* ---- Stopping. The fills are queued before the abort, because the abort blocks other calls to the
 * driver while it waits for the whole device. */

typedef struct shutdown {
    weft_gpu *gpu;
    weft_error cause; /* WEFT_OK if the group was left in good order */
    atomic_bool is_over, have_fills_ended;
} shutdown;

static weft_poll poll_replays(void *context)
{
    shutdown *self = context;

    if (self->cause.status != WEFT_OK && weft_fences_any_replay(&self->gpu->fences))
        weft_gpu_record_failure(self->gpu, weft_error_raise(&self->cause));
    weft_fences_fill_replays(&self->gpu->fences);
    return weft_poll_flag(&self->is_over);
}

static void *run_fills(void *context)
{
    shutdown *self = context;

    weft_wait_set_background();
    weft_fences_fill_calls(&self->gpu->fences);
    weft_wait(&(weft_waiter){.poll = poll_replays, .context = self});
    atomic_store(&self->have_fills_ended, true);
    return NULL;
}

static weft_poll poll_never(void *unused)
{
    (void)unused;
    return WEFT_POLL_IDLE;
}

static weft_poll poll_communicators(void *context)
{
    weft_gpu *gpu = context;

    weft_fences_await_fill(&gpu->fences);
    for (int i = 0; i < atomic_load(&gpu->communicator_count); i++)
        if (weft_communicator_is_ending(gpu->communicators[i]))
            return WEFT_POLL_IDLE;
    return WEFT_POLL_DONE;
}

static weft_poll poll_filled(void *fences)
{
    return weft_fences_await_fill(fences) ? WEFT_POLL_IDLE : WEFT_POLL_DONE;
}

static void abort_communicators_of(weft_gpu *gpu, const weft_op_info *call)
{
    if (call->role == WEFT_FOR_COLLECTIVES && atomic_load(&gpu->collectives))
        weft_communicator_leave(atomic_load(&gpu->collectives), false);
    for (int i = 0; call->role == WEFT_FOR_P2P && i < 2 * gpu->size; i++)
        if (weft_op_needs_rank(call, weft_peer_of_pair(i)) &&
            atomic_load(&gpu->pairs[i].communicator))
            weft_communicator_leave(atomic_load(&gpu->pairs[i].communicator), false);
}

/* Idle communicators are aborted later, so that their aborts hold up no fill of a replay. */
static void abort_calls(weft_gpu *gpu)
{
    weft_wait(&(weft_waiter){.poll = poll_never, .timeout_ms = WEFT_ABORT_DELAY_MS});
    WEFT_FOR_EACH (weft_fence, fence, &gpu->fences.list)
        abort_communicators_of(gpu, &fence->call);
    WEFT_FOR_EACH (weft_fence, fence, &gpu->fences.list)
        weft_fence_start_kernels(fence);
    weft_wait(&(weft_waiter){.poll = poll_communicators, .context = gpu});
}

static void stop(shutdown *self)
{
    weft_gpu *gpu = self->gpu;
    const bool is_healthy = self->cause.status == WEFT_OK;
    const bool has_fences = weft_fences_close(&gpu->fences);
    /* Detached, since the process may exit once the stage is STOPPED, before any join. */
    const bool fills =
        has_fences && weft_thread_start_detached("weft-fill", run_fills, self) == WEFT_OK;

    if (has_fences && !is_healthy)
        abort_calls(gpu);
    for (int i = 0; i < atomic_load(&gpu->communicator_count); i++)
        weft_communicator_leave(gpu->communicators[i], is_healthy);
    weft_wait(&(weft_waiter){.poll = poll_communicators, .context = gpu});
    atomic_store(&gpu->stage, WEFT_GPU_STOPPED);

    weft_wait(&(weft_waiter){.poll = poll_filled, .context = &gpu->fences});
    weft_fences_release_all(&gpu->fences);
    atomic_store(&self->is_over, true);
    if (fills)
        weft_wait(&(weft_waiter){.poll = weft_poll_flag, .context = &self->have_fills_ended});
}

static void *run(void *context)
{
    weft_gpu *gpu = context;
    shutdown ending = {gpu};

    weft_wait_set_background();
    weft_wait(&(weft_waiter){
        .poll = poll_leaving, .watch = watch, .context = gpu, .eventcount = &gpu->eventcount});
    report_replay(gpu, NULL);
    weft_error_keep(&ending.cause, weft_gpu_check_communicators(gpu));

    pthread_mutex_lock(&gpu->lock);
    atomic_store(&gpu->stage, WEFT_GPU_STOPPING);
    pthread_mutex_unlock(&gpu->lock);
    stop(&ending);
    weft_gpu_release(gpu);
    return NULL;
}

/* ---- For the group */

weft_status weft_gpu_watchdog_start(weft_gpu *gpu)
{
    atomic_fetch_add(&gpu->references, 1);
    const weft_status status = weft_thread_start_detached("weft-gpu", run, gpu);
    if (status != WEFT_OK)
        atomic_fetch_sub(&gpu->references, 1);
    return status;
}

weft_status weft_gpu_watchdog_add(weft_gpu *gpu, weft_ccl_comm comm, const void *id,
                                  weft_communicator **made)
{
    const weft_group *group = gpu->group;
    const weft_communicator_setup setup = {gpu->ccl, comm, group->backend, group->state,
                                           group->rank};

    pthread_mutex_lock(&gpu->lock);
    const weft_status status = atomic_load(&gpu->stage) == WEFT_GPU_WATCHED
                                   ? weft_communicator_open(&setup, id, made)
                                   : weft_fail(WEFT_ERR_ABORTED, "the group is being destroyed");
    if (status == WEFT_OK) {
        gpu->communicators[atomic_load(&gpu->communicator_count)] = *made;
        atomic_fetch_add(&gpu->communicator_count, 1);
    }
    pthread_mutex_unlock(&gpu->lock);
    return status;
}

void weft_gpu_watchdog_stop(weft_gpu *gpu)
{
    atomic_store(&gpu->is_leaving, true);
    weft_eventcount_notify(&gpu->eventcount);
}

static weft_poll poll_stopping(void *gpu)
{
    return ((weft_gpu *)gpu)->stage != WEFT_GPU_WATCHED ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

static weft_poll poll_stopped(void *gpu)
{
    return ((weft_gpu *)gpu)->stage == WEFT_GPU_STOPPED ? WEFT_POLL_DONE : WEFT_POLL_IDLE;
}

void weft_gpu_watchdog_finish(weft_gpu *gpu)
{
    weft_gpu_watchdog_stop(gpu);
    weft_wait(&(weft_waiter){.poll = poll_stopping, .context = gpu, .uninterruptible = true});
    weft_wait(&(weft_waiter){
        .poll = poll_stopped, .context = gpu, .timeout_ms = CLOSE_MS, .uninterruptible = true});
}

void weft_gpu_release(weft_gpu *gpu)
{
    if (atomic_fetch_sub(&gpu->references, 1) > 1)
        return;
    for (int i = 0; i < gpu->communicator_count; i++)
        weft_communicator_close(gpu->communicators[i]);
    for (const weft_pair *pair = gpu->pairs; pair < gpu->pairs + 2 * (size_t)gpu->size; pair++) {
        weft_work_release(pair->exchange);
        weft_stream_release_idle(pair->stream, WEFT_RELEASE_MS);
        free(pair->id);
    }
    weft_fences_free(&gpu->fences);
    free(gpu);
}

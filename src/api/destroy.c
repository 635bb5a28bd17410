/* Leaving a group, by destroying it or by exiting. Pending work and sends are finished first. */
#include "api/internal.h"
#include "base/process.h"
#include "group/progress.h"
#include "offload/offload.h"

#include <stdio.h>
#include <stdlib.h>

enum { FAILED_EXIT_MS = 500 };

static weft_group *open_groups; /* the newest first, under the process lock */

static weft_status finish_stream(weft_group *group, weft_stream *stream, uint64_t deadline)
{
    const uint64_t timeout_ms = atomic_load(&group->timeout_ms);

    if (!stream || weft_stream_is_current(stream))
        return WEFT_OK;
    const weft_status status = weft_stream_finish(stream, weft_timeout_until(deadline));
    /* A call that times out breaks the group itself. */
    if (status != WEFT_ERR_TIMEOUT || deadline != WEFT_NEVER ||
        group->backend->check(group->state) != WEFT_OK)
        return status;
    return weft_group_break(group, "destroying the group",
                            weft_fail(status, "a function on its stream did not return within %g s",
                                      (double)timeout_ms / 1000));
}

static bool ends_all_waiting(weft_status status)
{
    return status == WEFT_ERR_TIMEOUT || status == WEFT_ERR_INTERRUPTED;
}

/* A mismatch fails only one call, so the later steps still run. The first failure is the result. */
static weft_status finalize(weft_group *group, uint64_t deadline)
{
    weft_status status = WEFT_OK;
    weft_error first = {WEFT_OK};

    if (atomic_load(&group->has_left))
        return WEFT_OK;
    if (group->backend->check(group->state) != WEFT_OK)
        return weft_gpu_check_calls(group);
    for (int step = 0; step < WEFT_STREAM_ROLES + 2 && !ends_all_waiting(status); step++) {
        if (step < WEFT_STREAM_ROLES)
            status = finish_stream(group, atomic_load(&group->streams[step]), deadline);
        else if (step == WEFT_STREAM_ROLES)
            status = weft_gpu_finish(group, deadline);
        else
            status =
                group->backend->finalize(group->state, deadline, atomic_load(&group->timeout_ms));
        if (first.status == WEFT_OK || ends_all_waiting(status))
            weft_error_keep(&first, status);
    }
    return weft_error_raise(&first);
}

static void leave(weft_group *group)
{
    if (atomic_exchange(&group->has_left, true))
        return;
    if (atomic_load(&group->gpu))
        weft_gpu_leave(atomic_load(&group->gpu));
    group->backend->leave(group->state);
    for (size_t i = 0; i < WEFT_COUNT_OF(group->streams); i++)
        if (atomic_load(&group->streams[i]))
            weft_stream_begin_closing(atomic_load(&group->streams[i]));
}

static bool runs_caller(const weft_group *group)
{
    return weft_current_stream && weft_current_stream->owner.group == group;
}

weft_status weft_group_finalize(weft_group *group, uint64_t timeout_ms)
{
    WEFT_TRY(weft_group_check(group, "group_finalize"));
    if (runs_caller(group))
        return WEFT_OK;
    const weft_error outcome = weft_error_capture(
        finalize(group, timeout_ms ? weft_after(weft_now(), timeout_ms) : WEFT_NEVER));
    leave(group);
    return weft_in("group_finalize", weft_error_raise(&outcome));
}

/* For callers that cannot return a status. This thread's last error is preserved. */
static void finalize_or_warn(weft_group *group)
{
    const weft_error kept = weft_error_save();
    if (finalize(group, WEFT_NEVER) != WEFT_OK)
        fprintf(stderr, "weft: %s left a group with unfinished work: %s\n",
                weft_group_name(group, group->rank).chars, weft_last_error());
    weft_error_raise(&kept);
}

/* ---- Exiting */

/* The group stays alive until `is_exiting` is cleared. */
static weft_group *take_open_group(void)
{
    weft_process_lock();
    weft_group *group = open_groups;
    if (group) {
        open_groups = group->next;
        group->is_exiting = true;
    }
    weft_process_unlock();
    return group;
}

/* A failing rank waits only briefly, because its peers may be waiting for it in another group. */
static void finalize_all(int exit_status)
{
    const uint64_t deadline = weft_after(weft_now(), FAILED_EXIT_MS);

    for (weft_group *group; (group = take_open_group());) {
        if (group->generation != weft_process_generation())
            continue;
        if (exit_status == EXIT_SUCCESS)
            finalize_or_warn(group);
        else
            finalize(group, deadline);
        group->is_exiting = false;
    }
}

void weft_group_register(weft_group *group)
{
    weft_process_at_exit(WEFT_EXIT_FINALIZE, finalize_all);
    weft_process_lock();
    group->next = open_groups;
    open_groups = group;
    weft_process_unlock();
}

/* False if another thread is finalizing the group for the process's exit. */
static bool unregister(const weft_group *group)
{
    weft_group **link = &open_groups;

    weft_process_lock();
    while (*link && *link != group)
        link = &(*link)->next;
    if (*link)
        *link = group->next;
    weft_process_unlock();
    return !group->is_exiting;
}

/* ---- Destroying */

static void *close_and_free(void *context)
{
    weft_group *group = context;

    weft_progress_join(group);
    for (size_t i = 0; i < WEFT_COUNT_OF(group->streams); i++)
        if (atomic_load(&group->streams[i]))
            weft_stream_close(atomic_load(&group->streams[i]));
    if (atomic_load(&group->gpu))
        weft_gpu_close(atomic_load(&group->gpu));
    group->backend->close(group->state);
    weft_root_group_remove(group->root);
    weft_report_free(&group->report->head);
    free(group);
    return NULL;
}

/* False if a function on one of the streams does not return. */
static bool drain_streams(weft_group *group)
{
    bool is_drained = true;

    for (size_t i = 0; i < WEFT_COUNT_OF(group->streams); i++)
        if (atomic_load(&group->streams[i]))
            is_drained &= weft_stream_drain(atomic_load(&group->streams[i]));
    return is_drained;
}

static void destroy(weft_group *group)
{
    finalize_or_warn(group);
    leave(group);
    if (drain_streams(group))
        close_and_free(group);
    else /* the stuck function may still use the group */
        weft_thread_start_detached("weft-destroy", close_and_free, group);
}

static void *destroy_in_background(void *group)
{
    weft_wait_set_background();
    destroy(group);
    return NULL;
}

void weft_group_destroy(weft_group *group)
{
    /* A forked child has neither the threads nor the memory, and must not act for its parent. */
    if (!group || group->generation != weft_process_generation() || !unregister(group))
        return;
    if (runs_caller(group))
        weft_thread_start_detached("weft-destroy", destroy_in_background, group);
    else
        destroy(group);
}

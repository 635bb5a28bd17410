/* A formed group: its streams, its timeout, and breaking it. */
#include "group/group.h"

#include "base/inlining.h"
#include "base/process.h"
#include "base/settings.h"
#include "base/trace.h"
#include "offload/offload.h"

static _Thread_local uint64_t thread_timeout_ms;
/* While this is 0, calls skip the look-up of thread-local storage, which is a function call. */
static atomic_int threads_with_timeout;

weft_status weft_group_check(const weft_group *group, const char *operation)
{
    if (!group)
        return weft_fail(WEFT_ERR_INVALID, "%s: group is NULL", operation);
    return weft_in(operation, weft_process_check(group->generation, "group"));
}

int weft_group_rank(const weft_group *group)
{
    return group ? group->rank : -1;
}

int weft_group_size(const weft_group *group)
{
    return group ? group->size : -1;
}

bool weft_group_is_gone(const weft_group *group, int rank)
{
    return weft_group_check(group, "group_is_gone") == WEFT_OK && rank >= 0 && rank < group->size &&
           group->backend->is_gone(group->state, rank);
}

static weft_status check_for_stream(void *context)
{
    const weft_group *group = context;
    return group->backend->check(group->state);
}

static weft_status break_for_stream(void *group, const char *operation, weft_status status)
{
    status = weft_group_break(group, operation, status);
    weft_trace_failure();
    return status;
}

WEFT_SLOW_PATH static weft_status make_stream(weft_group *group, int device,
                                              _Atomic(weft_stream *) *slot, weft_stream **stream)
{
    const weft_stream_owner owner = {group, &group->timeout_ms, check_for_stream, break_for_stream};
    weft_stream *none = NULL;
    bool high = group->high_priority;

    if (!high)
        WEFT_TRY(weft_setting_flag("WEFT_HIGH_PRIORITY", &high));
    WEFT_TRY(
        weft_stream_open(device, high ? WEFT_PRIORITY_HIGH : WEFT_PRIORITY_NORMAL, owner, stream));
    if (!atomic_compare_exchange_strong(slot, &none, *stream)) {
        weft_stream_close(*stream); /* another thread was first */
        *stream = none;
    }
    return WEFT_OK;
}

weft_status weft_group_stream(weft_group *group, weft_stream_role role, weft_stream **stream)
{
    *stream = atomic_load_explicit(&group->streams[role], memory_order_acquire);
    return *stream ? WEFT_OK : make_stream(group, WEFT_HOST, &group->streams[role], stream);
}

weft_status weft_group_stream_on(weft_group *group, weft_stream_role role, int device,
                                 weft_stream **stream)
{
    _Atomic(weft_stream *) *slot = &group->streams[WEFT_STREAM_ROLES + role];
    weft_gpu *gpu;

    if (device == WEFT_HOST)
        return weft_group_stream(group, role, stream);
    WEFT_TRY(weft_gpu_bind(group, device, &gpu));
    *stream = atomic_load(slot);
    return *stream ? WEFT_OK : make_stream(group, device, slot, stream);
}

static weft_status query_stream(weft_group *group, const char *operation, weft_stream_role role,
                                int device, weft_stream **stream)
{
    WEFT_TRY(weft_group_check(group, operation));
    WEFT_TRY(weft_in(operation, weft_stream_check_request(device, stream)));
    return weft_in(operation, weft_group_stream_on(group, role, device, stream));
}

weft_status weft_group_collective_stream(weft_group *group, int device, weft_stream **stream)
{
    return query_stream(group, "group_collective_stream", WEFT_FOR_COLLECTIVES, device, stream);
}

weft_status weft_group_p2p_stream(weft_group *group, int device, weft_stream **stream)
{
    return query_stream(group, "group_p2p_stream", WEFT_FOR_P2P, device, stream);
}

weft_status weft_group_set_timeout(weft_group *group, uint64_t timeout_ms)
{
    WEFT_TRY(weft_group_check(group, "group_set_timeout"));
    WEFT_TRY(weft_setting_timeout(timeout_ms, &timeout_ms));
    atomic_store(&group->timeout_ms, timeout_ms);
    return WEFT_OK;
}

uint64_t weft_set_thread_timeout(uint64_t timeout_ms)
{
    const uint64_t previous = thread_timeout_ms;

    if ((timeout_ms != 0) != (previous != 0))
        atomic_fetch_add(&threads_with_timeout, timeout_ms != 0 ? 1 : -1);
    thread_timeout_ms = timeout_ms;
    return previous;
}

bool weft_call_has_own_timeout(void)
{
    return thread_timeout_ms != 0;
}

WEFT_SLOW_PATH static uint64_t thread_timeout_or(uint64_t timeout_ms)
{
    return thread_timeout_ms != 0 ? thread_timeout_ms : timeout_ms;
}

uint64_t weft_group_call_timeout(const weft_group *group)
{
    const uint64_t timeout_ms = atomic_load_explicit(&group->timeout_ms, memory_order_relaxed);

    return atomic_load_explicit(&threads_with_timeout, memory_order_relaxed) == 0
               ? timeout_ms
               : thread_timeout_or(timeout_ms);
}

WEFT_SLOW_PATH weft_status weft_group_break(weft_group *group, const char *operation,
                                            weft_status status)
{
    weft_describe("%s could not go on with %s: %s", weft_group_name(group, group->rank).chars,
                  operation, weft_last_error());
    group->backend->explain(group->state, status);
    return group->backend->abort(group->state, status);
}

void weft_group_abort(weft_group *group, const char *reason)
{
    if (weft_group_check(group, "group_abort") != WEFT_OK)
        return;
    weft_describe("%s aborted the group%s%s", weft_group_name(group, group->rank).chars,
                  reason ? ": " : "", reason ? reason : "");
    group->backend->explain(group->state, WEFT_ERR_ABORTED);
    group->backend->abort(group->state, WEFT_ERR_ABORTED);
    weft_trace_failure();
}

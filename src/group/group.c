/* An open group: its streams, its timeout, and breaking it. */
#include "group/group.h"

#include "base/inlining.h"
#include "base/process.h"
#include "base/recorder.h"
#include "base/settings.h"

static _Thread_local uint64_t thread_timeout_ms;
/* While this is 0, calls skip the look-up of thread-local storage, which is a function call. */
static atomic_int threads_with_timeout;

weft_status weft_group_check(const weft_group *group, const char *operation)
{
    if (!group)
        return weft_fail(WEFT_ERR_INVALID, "%s: group is NULL", operation);
    return weft_in(operation, weft_process_check(group->generation, "group"));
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

static weft_stream_owner as_owner(weft_group *group)
{
    return (weft_stream_owner){group, &group->timeout_ms, check_for_stream, break_for_stream};
}

/* Puts `*stream` in the slot, or else closes it and takes the one that another thread put there. */
static void install(_Atomic(weft_stream *) *slot, weft_stream **stream)
{
    weft_stream *first = NULL;

    if (!atomic_compare_exchange_strong(slot, &first, *stream)) {
        weft_stream_close(*stream);
        *stream = first;
    }
}

WEFT_SLOW_PATH weft_status weft_group_stream_on(weft_group *group, const weft_device_ops *ops,
                                                int device, weft_stream_role role,
                                                weft_stream **stream)
{
    _Atomic(weft_stream *) *slot =
        &group->streams[(device == WEFT_HOST ? 0 : WEFT_STREAM_ROLES) + role];
    bool high = group->high_priority;

    if ((*stream = atomic_load(slot)))
        return WEFT_OK;
    if (!high)
        WEFT_TRY(weft_setting_flag("WEFT_HIGH_PRIORITY", &high));
    WEFT_TRY(weft_stream_open(ops, device, high ? WEFT_PRIORITY_HIGH : WEFT_PRIORITY_NORMAL,
                              as_owner(group), stream));
    install(slot, stream);
    return WEFT_OK;
}

static weft_status check_adopted(const weft_stream *stream, weft_device_stream native)
{
    if (!stream || stream->native.handle == native.handle)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID,
                     "the group already has another stream on %s %d, and that never changes",
                     native.ops->noun, native.device);
}

weft_status weft_group_adopt_streams(weft_group *group, const weft_device_stream *natives)
{
    _Atomic(weft_stream *) *slots = &group->streams[WEFT_STREAM_ROLES];
    weft_stream *stream;

    for (int role = 0; role < WEFT_STREAM_ROLES; role++)
        WEFT_TRY(check_adopted(atomic_load(&slots[role]), natives[role]));
    for (int role = 0; role < WEFT_STREAM_ROLES; role++) {
        WEFT_TRY(weft_stream_wrap(natives[role], as_owner(group), &stream));
        install(&slots[role], &stream);
        WEFT_TRY(check_adopted(stream, natives[role]));
    }
    return WEFT_OK;
}

weft_status weft_group_stream(weft_group *group, weft_stream_role role, weft_stream **stream)
{
    *stream = atomic_load_explicit(&group->streams[role], memory_order_acquire);
    return *stream ? WEFT_OK : weft_group_stream_on(group, NULL, WEFT_HOST, role, stream);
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

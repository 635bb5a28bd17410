#include "offload/device_op.h"

#include "base/recorder.h"
#include "group/submit.h"
#include "offload/connect.h"
#include "offload/failure.h"
#include "offload/watchdog.h"
#include "stream/device_sync.h"

#include <stdlib.h>

/* For the kernels to end and the outputs to be filled. Neither happens behind other work. */
enum { DRAINING_MS = WEFT_ABORT_DELAY_MS + WEFT_FILL_MS + 500 };

static weft_lane *lane_of(const weft_flight *self)
{
    return &self->gpu->lanes[self->rules->role];
}

/* The GPU must not wait for the flight's task, which hears of earlier calls' ends late. */
static void approve(weft_end_hook *hook, weft_status status)
{
    const weft_flight *self = (weft_flight *)((char *)hook - offsetof(weft_flight, on_verdict));

    if (status == WEFT_OK && (!self->rules->judge || self->rules->judge(self) == WEFT_OK))
        weft_hold_approve(self->hold);
}

static weft_status await_verdict(weft_flight *self)
{
    weft_work *comparison = self->comparison;

    if (!comparison)
        return WEFT_OK;
    self->comparison = NULL;
    WEFT_TRY(weft_group_await(self->base.group, self->base.task.operation, comparison));
    return self->rules->judge ? self->rules->judge(self) : WEFT_OK;
}

/* ---- On the group's stream */

static weft_poll poll_launched(void *self)
{
    return atomic_load(&((weft_flight *)self)->base.task.work->launched) ? WEFT_POLL_DONE
                                                                         : WEFT_POLL_IDLE;
}

static weft_status watch_kernels(void *context)
{
    weft_flight *self = context;
    weft_group *group = self->base.group;

    WEFT_TRY(group->backend->check(group->state));
    return weft_gpu_check_peers(group, &self->call, false, &self->watch);
}

/* Passes on `status`, and words it if it is a timeout. */
static weft_status name_timeout(const weft_flight *self, weft_status status, const char *awaited)
{
    return status == WEFT_ERR_TIMEOUT
               ? weft_gpu_time_out(self->base.group, &self->call, false, awaited)
               : status;
}

/* The caller's thread has timeouts of its own, which say more, unless it is stuck inside NCCL. */
static weft_status await_launch(weft_flight *self)
{
    const uint64_t timeout_ms = self->base.task.timeout_ms;
    const weft_waiter waiter = {
        .poll = poll_launched,
        .watch = watch_kernels,
        .context = self,
        .eventcount = &self->base.task.work->eventcount,
        .timeout_ms = weft_max(timeout_ms, timeout_ms + UINT64_C(2) * WEFT_LAUNCH_SLACK_MS)};
    return name_timeout(self, weft_wait(&waiter), "NCCL to launch it");
}

static weft_status await_kernels(weft_flight *self)
{
    const weft_group *group = self->base.group;

    weft_hold_admit(self->hold);
    WEFT_TRY(await_launch(self));
    WEFT_TRY(group->backend->check(group->state));
    weft_record_start(self->record);
    WEFT_TRY(name_timeout(
        self,
        weft_event_await(self->base.task.work->event, watch_kernels, self,
                         self->base.task.timeout_ms),
        self->rules->role == WEFT_FOR_P2P
            ? "the GPUs: its peers have made the call, but it may be queued behind a send or "
              "receive that belongs in its batch"
            : "the GPUs: its peers have made the call, but earlier work may be holding up one of "
              "their streams"));
    /* An abort ends the kernels too. */
    return weft_gpu_check_communicators(self->gpu);
}

/* The queued calls of a broken group share one deadline. */
static void drain(weft_flight *self, const weft_error *error)
{
    weft_work *work = self->base.task.work;
    weft_lane *lane = lane_of(self);

    weft_gpu_watchdog_stop(self->gpu);
    if (weft_wait(&(weft_waiter){.poll = poll_launched,
                                 .context = self,
                                 .eventcount = &work->eventcount,
                                 .timeout_ms = self->base.task.timeout_ms}) != WEFT_OK)
        return;
    if (weft_hold_is_armed(self->hold))
        weft_gpu_note_failure(self->gpu, weft_error_raise(error));

    const uint64_t now = weft_now();
    if (lane->drained_by == 0)
        lane->drained_by = weft_after(now, DRAINING_MS);
    if (now < lane->drained_by)
        weft_event_await(work->event, NULL, NULL, (lane->drained_by - now) / WEFT_MILLISECOND + 1);
}

/* NCCL has the call whatever goes wrong, so every failure must break the group. */
static weft_status follow(weft_task *task, weft_stream *stream)
{
    weft_flight *self = (weft_flight *)task;
    weft_group *group = self->base.group;
    weft_status status = await_verdict(self);
    weft_error error;

    if (status != WEFT_OK)
        group->backend->abort(group->state, status);
    if ((status = weft_queued_op_await_inputs(&self->base, stream)) == WEFT_OK)
        status = await_kernels(self);
    if (status != WEFT_OK)
        status = weft_group_break(group, self->base.task.operation, status);

    weft_error_keep(&error, status);
    if (error.status != WEFT_OK) {
        drain(self, &error);
        weft_stream_set_sticky_error(stream, weft_error_raise(&error), false);
    } else if (!self->call.is_captured) {
        weft_hold_retire(self->hold);
    }
    atomic_fetch_sub(&self->gpu->in_flight, 1);
    return weft_close_record(self->record, weft_error_raise(&error));
}

/* ---- On the caller's thread */

static weft_status check_inputs(const weft_uses *deps, weft_stream *stream)
{
    weft_status status = weft_stream_check_input(stream);

    for (size_t i = 0; i < deps->count && status == WEFT_OK; i++)
        status = weft_stream_check_failure(deps->streams[i]);
    return weft_in("earlier work on its stream failed", status);
}

static bool awaits_host(const weft_uses *deps, weft_stream *stream)
{
    bool is_held = weft_host_flag_is_pending(stream);

    for (size_t i = 0; i < deps->count; i++)
        is_held |= weft_host_flag_is_pending(deps->streams[i]);
    return is_held;
}

static weft_status is_any_capturing(const weft_uses *deps, bool *capturing)
{
    *capturing = false;
    for (size_t i = 0; i < deps->count && !*capturing; i++)
        WEFT_TRY(weft_cuda.is_capturing(deps->streams[i]->native, capturing));
    return WEFT_OK;
}

weft_status weft_flight_create(weft_group *group, const weft_flight_rules *rules,
                               weft_call_kind kind, const void *arguments, const weft_uses *deps,
                               size_t bytes, weft_flight **flight)
{
    weft_held_call call = {rules->role, weft_call_shapes[kind].name,
                           .timeout_ms = weft_group_call_timeout(group)};
    const int device = deps->streams[0]->native.device;
    weft_stream *stream;
    weft_work *work;
    int version;

    if (deps->caller)
        return weft_fail(WEFT_ERR_INVALID,
                         "one buffer is on GPU %d and another has no stream, but a call's must be "
                         "on one device",
                         device);
    WEFT_TRY(weft_nccl.load(&version));
    WEFT_TRY(weft_group_stream_on(group, rules->role, device, &stream));
    WEFT_TRY(weft_stream_check_room(stream));
    WEFT_TRY(is_any_capturing(deps, &call.is_captured));
    /* In this order, a function that fails meanwhile is seen by one of the two. */
    call.awaits_input = !call.is_captured && awaits_host(deps, stream);
    const weft_status inputs = check_inputs(deps, stream);
    /* A collective is refused in its turn. A batch has none, and its peers would take the next. */
    if (inputs != WEFT_OK && rules->role == WEFT_FOR_P2P)
        return weft_group_break(group, weft_call_shapes[kind].name, inputs);
    WEFT_TRY(inputs);
    if (call.is_captured)
        WEFT_TRY(rules->check_connected(atomic_load(&group->gpu), arguments));

    WEFT_TRY(weft_work_create(true, &work));
    weft_status status = weft_cuda.acquire_event(device, &work->event);
    if (status == WEFT_OK && !(*flight = weft_calloc(bytes, "a call on a GPU")))
        status = WEFT_ERR_RESOURCE;
    if (status != WEFT_OK) {
        weft_work_discard(work);
        return status;
    }
    **flight = (weft_flight){
        {{.run = follow, .work = work, .operation = call.operation, .timeout_ms = call.timeout_ms},
         group},
        rules,
        kind,
        atomic_load(&group->gpu),
        stream,
        call,
        .on_verdict = {approve}};
    return WEFT_OK;
}

static weft_status hold_and_push(weft_flight *self, const void *arguments, const weft_uses *deps,
                                 weft_hold **hold)
{
    weft_group *group = self->base.group;
    weft_status status = self->rules->hold(self, arguments);

    *hold = self->hold;
    if (status == WEFT_OK && self->comparison)
        weft_work_hook(self->comparison, &self->on_verdict);
    else if (status == WEFT_OK)
        weft_hold_approve(self->hold);

    atomic_fetch_add(&self->gpu->in_flight, 1);
    if (status == WEFT_OK &&
        (status = weft_queued_op_push(&self->base, self->stream, deps)) == WEFT_OK)
        return WEFT_OK;
    atomic_fetch_sub(&self->gpu->in_flight, 1);
    weft_group_break(group, self->base.task.operation, status);
    await_verdict(self); /* the comparison may be writing to the flight */
    return group->backend->check(group->state);
}

/* The task goes first, so that a mismatch is seen even if launching then waits for the peers. If it
 * succeeds, the flight is the stream's. */
static weft_status hand_over(weft_flight *self, void *arguments, const weft_uses *deps,
                             weft_hold **hold)
{
    weft_group *group = self->base.group;

    WEFT_TRY(self->rules->compare(self, arguments));
    weft_status status = self->gpu->compare_first ? await_verdict(self) : WEFT_OK;
    /* Only a collective fails on all ranks alike. A batch's other peers would wait for it. */
    if (status != WEFT_OK && self->rules->role == WEFT_FOR_P2P)
        status = group->backend->abort(group->state, status);
    if (status == WEFT_OK)
        status = hold_and_push(self, arguments, deps, hold);
    return status == WEFT_OK ? WEFT_OK : weft_close_record(self->record, status);
}

static weft_status enqueue(const weft_flight *plan, const void *arguments)
{
    const weft_device_stream stream = plan->stream->native;

    WEFT_TRY(weft_hold_begin(plan->hold, stream));
    WEFT_TRY(plan->rules->launch(plan->gpu, arguments, stream));
    WEFT_TRY(weft_hold_end(plan->hold, stream));
    return weft_cuda.record(stream, plan->base.task.work->event);
}

static weft_status take_off(const weft_flight *plan, const void *arguments)
{
    weft_status status = WEFT_OK;
    weft_error error;

    if (plan->rules->role == WEFT_FOR_COLLECTIVES)
        WEFT_TRY(weft_gpu_connect(plan->gpu, true));
    if ((status = enqueue(plan, arguments)) == WEFT_OK)
        return WEFT_OK;

    /* The caller takes its buffers back now, and NCCL's own thread may yet launch the kernels. */
    weft_error_keep(&error, weft_gpu_give_up(plan->base.group, plan->base.task.operation, status));
    weft_gpu_watchdog_stop(plan->gpu);
    weft_gpu_watchdog_await(plan->gpu);
    return weft_error_raise(&error);
}

weft_status weft_flight_launch(weft_flight *self, void *arguments, const weft_uses *deps,
                               weft_work **work)
{
    weft_flight plan = *self;
    weft_work *handle = weft_work_retain(plan.base.task.work);
    weft_lane *lane = lane_of(self);
    weft_status status = weft_gpu_lock(&lane->lock);

    if (status != WEFT_OK)
        status = weft_gpu_give_up(plan.base.group, plan.base.task.operation, status);
    else if ((status = hand_over(self, arguments, deps, &plan.hold)) != WEFT_OK)
        pthread_mutex_unlock(&lane->lock);
    if (status != WEFT_OK) {
        weft_work_discard(handle);
        free(self);
        return status;
    }
    status = take_off(&plan, arguments);
    atomic_store(&handle->launched, true);
    weft_eventcount_notify(&handle->eventcount);
    pthread_mutex_unlock(&lane->lock);

    if (status == WEFT_OK)
        return weft_order_after(plan.base.group, plan.base.task.operation, deps, handle, work);
    weft_work_release(handle);
    return status;
}

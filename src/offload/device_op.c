#include "offload/device_op.h"

#include "base/recorder.h"
#include "group/execute.h"
#include "offload/failure.h"
#include "offload/watchdog.h"
#include "stream/device_sync.h"

#include <stdlib.h>

/* For the kernels to end and the outputs to be filled, unless other work is queued before them. */
enum { DRAINING_MS = WEFT_ABORT_DELAY_MS + WEFT_FILL_MS + 500 };

/* Staggers the waits that share a timeout, so that the most informative message comes first: the
 * hosts' comparison names a late rank, and the launch names the library. */
static uint64_t staggered(uint64_t timeout_ms, uint64_t turn)
{
    enum { TURN_MS = 250 };
    return weft_max(timeout_ms, timeout_ms + turn * TURN_MS);
}

static weft_comm_slot *slot_of(const weft_device_op *self)
{
    return &self->gpu->slots[self->type->role];
}

/* Runs when the comparison ends. The tracking task would be too late: it polls earlier calls. */
static void approve(weft_end_hook *hook, weft_status status)
{
    const weft_device_op *self =
        (weft_device_op *)((char *)hook - offsetof(weft_device_op, on_compared));

    if (status == WEFT_OK &&
        (!self->type->check_result || self->type->check_result(self) == WEFT_OK))
        weft_fence_approve(self->fence);
}

static weft_status await_comparison(weft_device_op *self)
{
    weft_work *comparison = self->comparison;

    if (!comparison)
        return WEFT_OK;
    self->comparison = NULL;
    WEFT_TRY(weft_group_await(self->base.group, self->base.task.operation, comparison));
    return self->type->check_result ? self->type->check_result(self) : WEFT_OK;
}

/* ---- On the group's stream */

static weft_poll poll_launched(void *self)
{
    return atomic_load(&((weft_device_op *)self)->base.task.work->launched) ? WEFT_POLL_DONE
                                                                            : WEFT_POLL_IDLE;
}

static weft_wait_kind wait_kind_of(const weft_device_op *self)
{
    return self->type->role == WEFT_FOR_P2P ? WEFT_IN_DEVICE_TRANSFER : WEFT_IN_DEVICE_COLLECTIVE;
}

static weft_status watch_kernels(void *context)
{
    weft_device_op *self = context;
    weft_group *group = self->base.group;

    WEFT_TRY(group->backend->check(group->state));
    if (self->watch.next_check != 0 && weft_now() >= self->watch.next_check) {
        self->is_reported = true;
        weft_group_report_wait(group->report, wait_kind_of(self), weft_op_hop(&self->call));
    }
    return weft_gpu_check_peers(self->gpu, &self->call, false, &self->watch);
}

static weft_status await_kernels(weft_device_op *self)
{
    weft_group *group = self->base.group;
    weft_work *work = self->base.task.work;
    const uint64_t timeout_ms = self->base.task.timeout_ms;

    weft_fence_start_kernels(self->fence);
    if (self->call.sequence != 0)
        atomic_store_explicit(&group->report->last_on_device, self->call.sequence,
                              memory_order_relaxed);
    /* The caller times out first, with a better message, unless it is stuck in the library. */
    weft_status status = weft_wait(&(weft_waiter){.poll = poll_launched,
                                                  .watch = watch_kernels,
                                                  .context = self,
                                                  .eventcount = &work->eventcount,
                                                  .timeout_ms = staggered(timeout_ms, 2)});
    if (status == WEFT_ERR_TIMEOUT)
        return weft_gpu_time_out(group, &self->call, false, self->gpu->ccl->name, " to launch it");
    WEFT_TRY(status);
    WEFT_TRY(group->backend->check(group->state));
    weft_record_start(self->record);
    status = weft_event_await(work->event, watch_kernels, self, timeout_ms);
    if (status == WEFT_ERR_TIMEOUT)
        return weft_gpu_time_out(group, &self->call, false, weft_gpu_devices(self->gpu).chars,
                                 self->type->role == WEFT_FOR_P2P
                                     ? ": its peers have made the call, but it may be queued "
                                       "behind a send or receive that belongs in its batch"
                                     : ": its peers have made the call, but earlier work may be "
                                       "holding up one of their streams");
    /* An abort ends the kernels too, so their end does not prove success. */
    return status != WEFT_OK ? status : weft_gpu_check_communicators(self->gpu);
}

/* The queued calls of a broken group share one deadline. */
static void drain(weft_device_op *self, const weft_error *error)
{
    weft_work *work = self->base.task.work;
    weft_comm_slot *slot = slot_of(self);

    weft_gpu_watchdog_stop(self->gpu);
    if (weft_wait(&(weft_waiter){.poll = poll_launched,
                                 .context = self,
                                 .eventcount = &work->eventcount,
                                 .timeout_ms = self->base.task.timeout_ms}) != WEFT_OK)
        return;
    if (self->fence->is_armed) /* published by `launched` */
        weft_gpu_record_failure(self->gpu, weft_error_raise(error));

    const uint64_t now = weft_now();
    if (slot->drained_by == 0)
        slot->drained_by = weft_after(now, DRAINING_MS);
    if (now < slot->drained_by)
        weft_event_await(work->event, NULL, NULL, (slot->drained_by - now) / WEFT_MILLISECOND + 1);
}

/* The library has the call whatever goes wrong, so every failure must break the group. */
static weft_status track(weft_task *task, weft_stream *stream)
{
    weft_device_op *self = (weft_device_op *)task;
    weft_group *group = self->base.group;
    weft_status status = await_comparison(self);

    if (status != WEFT_OK)
        group->backend->abort(group->state, status);
    if ((status = weft_queued_op_await_inputs(&self->base, stream)) == WEFT_OK)
        status = await_kernels(self);
    if (self->is_reported)
        weft_group_report_end_wait(group->report, wait_kind_of(self));
    if (status != WEFT_OK)
        status = weft_group_break(group, self->base.task.operation, status);

    weft_error error = weft_error_capture(status);
    if (error.status != WEFT_OK) {
        drain(self, &error);
        weft_stream_set_sticky_error(stream, weft_error_raise(&error), false);
    } else if (!self->call.is_captured) {
        weft_fence_retire(self->fence);
    }
    atomic_fetch_sub(&self->gpu->unfinished_ops, 1);
    return weft_close_record(self->record, weft_error_raise(&error));
}

/* ---- On the caller's thread */

static weft_status check_inputs(const weft_stream_deps *deps, weft_stream *stream)
{
    weft_status status = weft_stream_check_input(stream);

    for (size_t i = 0; i < deps->count && status == WEFT_OK; i++)
        status = weft_stream_check_failure(deps->streams[i]);
    return weft_in("earlier work on its stream failed", status);
}

static bool awaits_host(const weft_stream_deps *deps, weft_stream *stream)
{
    bool is_pending = weft_host_flag_is_pending(stream);

    for (size_t i = 0; i < deps->count; i++)
        is_pending |= weft_host_flag_is_pending(deps->streams[i]);
    return is_pending;
}

static weft_status is_any_capturing(const weft_stream_deps *deps, bool *capturing)
{
    *capturing = false;
    for (size_t i = 0; i < deps->count && !*capturing; i++)
        WEFT_TRY(WEFT_ON_DEVICE(deps->streams[i]->native, is_capturing, capturing));
    return WEFT_OK;
}

weft_status weft_device_op_create(weft_group *group, const weft_ccl_ops *ccl,
                                  const weft_device_op_type *type, weft_call_kind kind,
                                  const void *arguments, const weft_stream_deps *deps, size_t bytes,
                                  weft_device_op **device_op)
{
    weft_op_info call = {type->role, kind, weft_call_shapes[kind].name,
                         .timeout_ms = weft_group_call_timeout(group)};
    const int device = deps->streams[0]->native.device;
    weft_stream *stream;
    weft_work *work;
    weft_gpu *gpu;
    int version;

    if (deps->caller)
        return weft_fail(WEFT_ERR_INVALID,
                         "one buffer is on %s %d and another has no stream, but a call's must be "
                         "on one device",
                         ccl->device->noun, device);
    WEFT_TRY(ccl->load(&version));
    WEFT_TRY(weft_gpu_bind(group, ccl, device, &gpu));
    WEFT_TRY(weft_group_stream_on(group, ccl->device, device, type->role, &stream));
    WEFT_TRY(weft_stream_check_room(stream));
    WEFT_TRY(is_any_capturing(deps, &call.is_captured));
    if (call.is_captured && !ccl->device->change_state)
        return weft_fail(WEFT_ERR_INVALID,
                         "its stream is being captured into a graph, but calls on %s cannot be",
                         ccl->device->a_noun);
    /* In this order, one of the two checks sees a function that fails meanwhile. */
    call.awaits_input = !call.is_captured && awaits_host(deps, stream);
    const weft_status inputs = check_inputs(deps, stream);
    /* Only a collective can be refused. A batch's peers would match the next batch instead. */
    if (inputs != WEFT_OK && type->role == WEFT_FOR_P2P)
        return weft_group_break(group, weft_call_shapes[kind].name, inputs);
    WEFT_TRY(inputs);
    if (call.is_captured)
        WEFT_TRY(type->check_connected(gpu, arguments));

    WEFT_TRY(weft_work_create(true, &work));
    weft_status status = weft_event_acquire(stream->native, &work->event);
    if (status == WEFT_OK && !(*device_op = weft_calloc(bytes, "a call on a GPU")))
        status = WEFT_ERR_RESOURCE;
    if (status != WEFT_OK) {
        weft_work_discard(work);
        return status;
    }
    **device_op = (weft_device_op){
        {{.run = track, .work = work, .operation = call.operation, .timeout_ms = call.timeout_ms},
         group},
        type,
        gpu,
        stream,
        call,
        .on_compared = {approve}};
    return WEFT_OK;
}

static weft_status fence_and_push(weft_device_op *self, const void *arguments,
                                  const weft_stream_deps *deps, weft_fence **fence)
{
    weft_group *group = self->base.group;
    weft_status status = self->type->create_fence(self, arguments);

    *fence = self->fence;
    if (status == WEFT_OK && self->comparison)
        weft_work_hook(self->comparison, &self->on_compared);
    else if (status == WEFT_OK)
        weft_fence_approve(self->fence);

    atomic_fetch_add(&self->gpu->unfinished_ops, 1);
    if (status == WEFT_OK &&
        (status = weft_queued_op_push(&self->base, self->stream, deps)) == WEFT_OK)
        return WEFT_OK;
    atomic_fetch_sub(&self->gpu->unfinished_ops, 1);
    weft_group_break(group, self->base.task.operation, status);
    await_comparison(self); /* the comparison may be writing to `self` */
    return group->backend->check(group->state);
}

/* Such a call would wait for its peers inside the library, which gives up after a time of its own,
 * names nobody, and holds up the device's other calls until then. So it waits on the hosts. */
static bool connects_in_library(const weft_device_op *self)
{
    return self->gpu->ccl->blocks_to_connect && self->type->role == WEFT_FOR_COLLECTIVES &&
           !(slot_of(self)->launched_kinds >> self->call.kind & 1) &&
           !weft_holds_up_comparison(self->base.group);
}

/* The task is queued before the launch, so that a mismatch is seen even if the launch waits for the
 * peers. After a success the stream owns `self`. */
static weft_status compare_and_push(weft_device_op *self, void *arguments,
                                    const weft_stream_deps *deps, weft_fence **fence)
{
    weft_group *group = self->base.group;

    WEFT_TRY(self->type->compare(self, arguments));
    weft_status status =
        self->gpu->compare_first || connects_in_library(self) ? await_comparison(self) : WEFT_OK;
    /* The group stays usable only if all ranks fail alike, before any has launched. An interrupt
     * has broken it already. */
    const bool fails_alike = self->gpu->compare_first && self->type->role == WEFT_FOR_COLLECTIVES;
    if (status != WEFT_OK && status != WEFT_ERR_INTERRUPTED && !fails_alike)
        status = group->backend->abort(group->state, status);
    if (status == WEFT_OK) {
        slot_of(self)->launched_kinds |= UINT64_C(1) << self->call.kind;
        status = fence_and_push(self, arguments, deps, fence);
    }
    return status == WEFT_OK ? WEFT_OK : weft_close_record(self->record, status);
}

static weft_status enqueue(const weft_device_op *copy, const void *arguments)
{
    const weft_device_stream stream = copy->stream->native;

    WEFT_TRY(weft_fence_begin(copy->fence, stream));
    WEFT_TRY(copy->type->launch(copy->gpu, arguments, stream, staggered(copy->call.timeout_ms, 1)));
    WEFT_TRY(weft_fence_end(copy->fence, stream));
    return weft_event_record(stream, copy->base.task.work->event);
}

static weft_status connect_and_enqueue(const weft_device_op *copy, const void *arguments)
{
    if (copy->type->role == WEFT_FOR_COLLECTIVES)
        WEFT_TRY(weft_gpu_connect(copy->gpu, true));
    const weft_status status = enqueue(copy, arguments);
    if (status == WEFT_OK)
        return WEFT_OK;

    /* The caller takes its buffers back now, but the library's thread may still launch kernels. */
    const weft_error error = weft_error_capture(
        weft_group_fail_call(copy->base.group, copy->base.task.operation, status));
    weft_gpu_watchdog_finish(copy->gpu);
    return weft_error_raise(&error);
}

weft_status weft_device_op_launch(weft_device_op *self, void *arguments,
                                  const weft_stream_deps *deps, weft_work **work)
{
    weft_device_op copy = *self;
    weft_work *handle = weft_work_retain(copy.base.task.work);
    weft_comm_slot *slot = slot_of(self);
    weft_status status = weft_gpu_lock(&slot->lock);

    if (status != WEFT_OK)
        status = weft_group_fail_call(copy.base.group, copy.base.task.operation, status);
    else if ((status = compare_and_push(self, arguments, deps, &copy.fence)) != WEFT_OK)
        pthread_mutex_unlock(&slot->lock);
    if (status != WEFT_OK) {
        weft_work_discard(handle);
        free(self);
        return status;
    }
    status = connect_and_enqueue(&copy, arguments);
    atomic_store(&handle->launched, true);
    weft_eventcount_notify(&handle->eventcount);
    pthread_mutex_unlock(&slot->lock);

    if (status == WEFT_OK)
        return weft_order_after(copy.base.group, copy.base.task.operation, deps, handle, work);
    weft_work_release(handle);
    return status;
}

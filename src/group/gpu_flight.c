#include "group/gpu_flight.h"

#include "base/recorder.h"
#include "group/submit.h"
#include "stream/shadow.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    /* A rank may exit when its own part is done, a little before the others' is. */
    PARTING_MS = 1000,
    /* For kernels to end after an abort. They cannot while they are queued behind other work. */
    DRAINING_MS = 1000,
    PEER_CHECK_MS = 50,
    SLACK_MS = 500,
};

static weft_lane *lane_of(const weft_flight *self)
{
    return &atomic_load(&self->job.group->gpu)->lanes[self->rules->role];
}

static weft_text name_of(const weft_flight *self)
{
    weft_text text = {""};

    weft_text_add(&text, "%s", self->job.task.operation);
    if (self->sequence > 0)
        weft_text_add(&text, " #%" PRIu64, self->sequence);
    return text;
}

static weft_status await_verdict(weft_flight *self)
{
    weft_work *comparison = self->comparison;

    if (!comparison)
        return WEFT_OK;
    self->comparison = NULL;
    WEFT_TRY(weft_group_await(self->job.group, self->job.task.operation, comparison));
    return self->rules->judge ? self->rules->judge(self) : WEFT_OK;
}

/* ---- On the group's stream */

static weft_poll poll_launched(void *self)
{
    return atomic_load(&((weft_flight *)self)->job.task.work->launched) ? WEFT_POLL_DONE
                                                                        : WEFT_POLL_IDLE;
}

/* A rank that destroys its group has done its part of every call, or else breaks the group. */
static int find_lost(const weft_flight *self)
{
    const weft_group *group = self->job.group;

    for (int rank = 0; rank < group->size; rank++)
        if (rank != group->rank && (!self->rules->needs || self->rules->needs(self, rank)) &&
            group->backend->is_gone(group->state, rank) &&
            !group->backend->has_destroyed(group->state, rank))
            return rank;
    return -1;
}

/* Between the GPUs of a host, NCCL never notices that a peer has died. */
static weft_status watch_kernels(void *context)
{
    weft_flight *self = context;
    const weft_group *group = self->job.group;
    const uint64_t now = weft_now();

    WEFT_TRY(group->backend->check(group->state));
    if (now < self->next_peer_check)
        return WEFT_OK;
    const int lost = find_lost(self);
    self->next_peer_check = weft_after(now, lost < 0 ? PEER_CHECK_MS : PARTING_MS);
    if (lost < 0 || !self->misses_peer) {
        self->misses_peer = lost >= 0;
        return WEFT_OK;
    }
    const weft_text name = name_of(self);
    return group->backend->abort(group->state,
                                 weft_fail(WEFT_ERR_PEER_LOST,
                                           "%s died or exited, but %s needed its GPU in %s",
                                           weft_group_name(group, lost).chars,
                                           weft_group_name(group, group->rank).chars, name.chars));
}

/* Passes on `status`, and words it if it is a timeout. */
static weft_status name_timeout(const weft_flight *self, weft_status status, const char *awaited)
{
    const weft_group *group = self->job.group;

    if (status != WEFT_ERR_TIMEOUT)
        return status;
    const weft_text name = name_of(self);
    weft_describe("%s timed out in %s (its timeout is %g s), waiting for %s",
                  weft_group_name(group, group->rank).chars, name.chars,
                  (double)self->job.task.timeout_ms / 1000, awaited);
    return group->backend->abort(group->state, status);
}

/* The caller's thread has timeouts of its own, which say more, unless it is stuck inside NCCL. */
static weft_status await_launch(weft_flight *self)
{
    const uint64_t timeout_ms = self->job.task.timeout_ms;
    const weft_waiter waiter = {.poll = poll_launched,
                                .watch = watch_kernels,
                                .context = self,
                                .bell = &self->job.task.work->bell,
                                .timeout_ms = weft_max(timeout_ms, timeout_ms + SLACK_MS)};
    return name_timeout(self, weft_wait(&waiter), "NCCL to launch it");
}

static weft_status await_kernels(weft_flight *self)
{
    const weft_group *group = self->job.group;

    self->next_peer_check = weft_after(weft_now(), PEER_CHECK_MS);
    WEFT_TRY(await_launch(self));
    WEFT_TRY(group->backend->check(group->state));
    weft_record_start(self->record);
    WEFT_TRY(name_timeout(
        self,
        weft_shadow_await(self->job.task.work->event, watch_kernels, self,
                          self->job.task.timeout_ms),
        self->rules->role == WEFT_FOR_P2P
            ? "the GPUs: its peers have made the call, but it may be queued behind a send or "
              "receive that belongs in its batch"
            : "the GPUs: its peers have made the call, but earlier work may be holding up one of "
              "their streams"));
    /* An abort ends the kernels too. */
    return weft_nccl.check(atomic_load(&lane_of(self)->communicator));
}

/* The queued calls of a broken group share one deadline. */
static void drain(weft_flight *self)
{
    weft_work *work = self->job.task.work;
    weft_lane *lane = lane_of(self);

    if (atomic_load(&lane->communicator))
        weft_nccl.leave(atomic_load(&lane->communicator));
    if (weft_wait(&(weft_waiter){.poll = poll_launched,
                                 .context = self,
                                 .bell = &work->bell,
                                 .timeout_ms = self->job.task.timeout_ms}) != WEFT_OK)
        return;

    const uint64_t now = weft_now();
    if (lane->drained_by == 0)
        lane->drained_by = weft_after(now, DRAINING_MS);
    if (now < lane->drained_by)
        weft_shadow_await(work->event, NULL, NULL, (lane->drained_by - now) / WEFT_MILLISECOND + 1);
}

/* NCCL has the call whatever goes wrong, so every failure must break the group. */
static weft_status follow(weft_task *task, weft_stream *stream)
{
    weft_flight *self = (weft_flight *)task;
    weft_group *group = self->job.group;
    weft_status status = await_verdict(self);
    weft_error error;

    if (status != WEFT_OK)
        group->backend->abort(group->state, status);
    if ((status = weft_job_await_inputs(&self->job, stream)) == WEFT_OK)
        status = await_kernels(self);
    if (status != WEFT_OK)
        status = weft_group_break(group, self->job.task.operation, status);

    weft_error_keep(&error, status);
    if (error.status != WEFT_OK) {
        drain(self);
        weft_stream_stick(stream, weft_error_raise(&error), false);
    }
    atomic_fetch_sub(&atomic_load(&group->gpu)->in_flight, 1);
    return weft_conclude(self->record, weft_error_raise(&error));
}

/* ---- On the caller's thread */

static weft_status check_inputs(const weft_uses *uses, weft_stream *stream)
{
    weft_status status = weft_stream_check_input(stream);

    for (size_t i = 0; i < uses->count && status == WEFT_OK; i++)
        status = weft_stream_check_failure(uses->streams[i]);
    return weft_in("earlier work on its stream failed", status);
}

static weft_status check_capture(const weft_gpu *gpu, const weft_uses *uses)
{
    for (size_t i = 0; i < uses->count && !atomic_load(&gpu->connected); i++) {
        bool capturing;
        WEFT_TRY(weft_cuda.is_capturing(uses->streams[i]->cuda, &capturing));
        if (capturing)
            return weft_fail(WEFT_ERR_INVALID, "a group's first call on a GPU cannot be captured "
                                               "into a graph: connect the group before");
    }
    return WEFT_OK;
}

weft_status weft_flight_create(weft_group *group, const weft_flight_rules *rules,
                               weft_call_kind kind, const weft_uses *uses, size_t bytes,
                               weft_flight **flight)
{
    const int device = uses->streams[0]->cuda.device;
    weft_stream *stream;
    weft_work *work;
    int version;

    if (uses->caller)
        return weft_fail(WEFT_ERR_INVALID,
                         "one buffer is on GPU %d and another has no stream, but a call's must be "
                         "on one device",
                         device);
    WEFT_TRY(weft_nccl.load(&version));
    WEFT_TRY(weft_group_stream_on(group, rules->role, device, &stream));
    WEFT_TRY(weft_stream_check_room(stream));
    const weft_status inputs = check_inputs(uses, stream);
    /* A collective is refused in its turn. A batch has none, and its peers would take the next. */
    if (inputs != WEFT_OK && rules->role == WEFT_FOR_P2P)
        return weft_group_break(group, weft_call_shapes[kind].name, inputs);
    WEFT_TRY(inputs);
    WEFT_TRY(check_capture(atomic_load(&group->gpu), uses));

    WEFT_TRY(weft_work_create(true, &work));
    weft_status status = weft_cuda.take_event(device, &work->event);
    if (status == WEFT_OK && !(*flight = weft_calloc(bytes, "a call on a GPU")))
        status = WEFT_ERR_RESOURCE;
    if (status != WEFT_OK) {
        weft_work_discard(work);
        return status;
    }
    **flight = (weft_flight){{{.run = follow,
                               .work = work,
                               .operation = weft_call_shapes[kind].name,
                               .timeout_ms = weft_group_call_timeout(group)},
                              group},
                             rules,
                             kind,
                             stream};
    return WEFT_OK;
}

static weft_status push(weft_flight *self, const weft_uses *uses)
{
    weft_group *group = self->job.group;
    weft_gpu *gpu = atomic_load(&group->gpu);

    atomic_fetch_add(&gpu->in_flight, 1);
    const weft_status status = weft_job_push(&self->job, self->stream, uses);
    if (status == WEFT_OK)
        return WEFT_OK;
    atomic_fetch_sub(&gpu->in_flight, 1);
    weft_group_break(group, self->job.task.operation, status);
    await_verdict(self); /* the comparison may be writing to the flight */
    return group->backend->check(group->state);
}

/* The task goes first, so that a mismatch is seen even if launching then waits for the peers. If it
 * succeeds, the flight is the stream's. */
static weft_status hand_over(weft_flight *self, void *arguments, const weft_uses *uses)
{
    weft_group *group = self->job.group;

    WEFT_TRY(self->rules->compare(self, arguments));
    weft_status status = atomic_load(&group->gpu)->compare_first ? await_verdict(self) : WEFT_OK;
    /* Only a collective fails on all ranks alike. A batch's other peers would wait for it. */
    if (status != WEFT_OK && self->rules->role == WEFT_FOR_P2P)
        status = group->backend->abort(group->state, status);
    if (status == WEFT_OK)
        status = push(self, uses);
    return status == WEFT_OK ? WEFT_OK : weft_conclude(self->record, status);
}

static weft_status take_off(const weft_flight *plan, const void *arguments)
{
    weft_group *group = plan->job.group;

    WEFT_TRY(weft_gpu_connect(group));
    weft_communicator *communicator = atomic_load(&lane_of(plan)->communicator);
    weft_status status = plan->rules->launch(communicator, arguments, plan->stream->cuda);
    if (status == WEFT_OK)
        status = weft_cuda.record(plan->stream->cuda, plan->job.task.work->event);
    if (status == WEFT_OK)
        return WEFT_OK;

    /* The caller takes its buffers back now, and NCCL's own thread may yet launch the kernels. */
    weft_error error;
    weft_error_keep(&error, weft_gpu_give_up(group, plan->job.task.operation, status));
    weft_nccl.leave(communicator);
    weft_nccl.await_end(communicator);
    return weft_error_raise(&error);
}

weft_status weft_flight_launch(weft_flight *self, void *arguments, const weft_uses *uses,
                               weft_work **work)
{
    const weft_flight plan = *self;
    weft_work *handle = weft_work_retain(plan.job.task.work);
    weft_lane *lane = lane_of(self);
    weft_status status = weft_gpu_lock(&lane->lock);

    if (status != WEFT_OK)
        status = weft_gpu_give_up(plan.job.group, plan.job.task.operation, status);
    else if ((status = hand_over(self, arguments, uses)) != WEFT_OK)
        pthread_mutex_unlock(&lane->lock);
    if (status != WEFT_OK) {
        weft_work_discard(handle);
        free(self);
        return status;
    }
    status = take_off(&plan, arguments);
    atomic_store(&handle->launched, true);
    weft_bell_ring(&handle->bell);
    pthread_mutex_unlock(&lane->lock);

    if (status == WEFT_OK)
        return weft_order_after(plan.job.group, plan.job.task.operation, uses, handle, work);
    weft_work_release(handle);
    return status;
}

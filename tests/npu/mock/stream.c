#include "stream.h"

#include <stdlib.h>

enum { MOST_STREAMS = 1984 };

static task_queue *queues;

task_queue *all_queues(void)
{
    return queues;
}

static task_queue *create_queue(bool is_default)
{
    task_queue *queue = zeroed(sizeof *queue);

    *queue = (task_queue){current_device(), .is_default = is_default, .next = queues};
    queue->device->streams++;
    return queues = queue;
}

static task_queue *default_queue(void)
{
    for (task_queue *each = queues; each; each = each->next)
        if (each->is_default && each->device == current_device() && !each->is_destroyed)
            return each;
    return create_queue(true);
}

aclError find_on_any_device(aclrtStream stream, task_queue **queue)
{
    TRY(check_context());
    stream = stream ? stream : default_queue();
    for (*queue = queues; *queue != stream; *queue = (*queue)->next)
        if (!(*queue)->next)
            misuse("a stream's handle is not one");
    if ((*queue)->is_destroyed)
        misuse("a stream was used after its destruction");
    return ACL_SUCCESS;
}

aclError find_queue(aclrtStream stream, task_queue **queue)
{
    TRY(find_on_any_device(stream, queue));
    if ((*queue)->device != current_device())
        return fail(ACL_ERROR_RT_STREAM_CONTEXT, "the stream is not in the current context");
    return ACL_SUCCESS;
}

static bool is_aborting(const task_queue *queue)
{
    return queue->running && queue->running->is_cancelled;
}

aclError find_open_queue(aclrtStream stream, task_queue **queue)
{
    TRY(check_caller());
    TRY(find_queue(stream, queue));
    TRY(check_not_stopped((*queue)->device));
    return is_aborting(*queue) ? fail(ACL_ERROR_RT_STREAM_ABORT, "the stream is being aborted")
                               : ACL_SUCCESS;
}

/* ---- Tasks */

void *task_create(size_t bytes, task_queue *queue, void (*run)(task *self))
{
    task *self = zeroed(bytes);

    self->run = run;
    self->queue = queue;
    return self;
}

void task_discard(task *self)
{
    if (self->destroy)
        self->destroy(self);
    for (size_t i = 0; i < self->block_count; i++)
        self->blocks[i]->tasks--;
    free(self->blocks);
    free(self);
}

static task *take_first(task_queue *queue)
{
    task *first = queue->first;

    if (first)
        queue->first = first->next;
    return first;
}

static void *run_queue(void *context)
{
    task_queue *queue = context;

    take_lock();
    while (queue->first) {
        pause_for(LATE_US);
        if (!(queue->running = take_first(queue)))
            break;
        queue->running->run(queue->running);
        task_discard(queue->running);
        queue->running = NULL;
        queue->ended++;
        announce_change();
    }
    queue->has_thread = false;
    release_lock();
    return NULL;
}

/* The mock cannot replay a graph, so it drops what is captured. */
void task_launch(task *self)
{
    task_queue *queue = self->queue;

    if (queue->is_captured) {
        task_discard(self);
        return;
    }
    *(queue->first ? &queue->last->next : &queue->first) = self;
    queue->last = self;
    queue->queued++;
    if (!queue->has_thread)
        run_detached(run_queue, queue);
    queue->has_thread = true;
}

bool task_await_change(task *self)
{
    if (!self->is_cancelled)
        await_change(FOREVER);
    return !self->is_cancelled;
}

static void cancel_tasks(task_queue *queue)
{
    for (task *each; (each = take_first(queue)); queue->ended++)
        task_discard(each);
    if (queue->running)
        queue->running->is_cancelled = true;
    announce_change();
}

void task_fail(task *self, aclError error)
{
    npu *device = self->queue->device;

    self->queue->failure = error;
    if (!device->stops_on_failure)
        return;
    device->failure = error;
    for (task_queue *each = queues; each; each = each->next)
        if (each->device == device)
            cancel_tasks(each);
}

typedef struct queue_wait {
    task task;
    const task_queue *other;
    uint64_t position;
} queue_wait;

static void run_queue_wait(task *self)
{
    const queue_wait *wait = (queue_wait *)self;

    while (wait->other->ended < wait->position && task_await_change(self))
        continue;
}

void queue_behind_all(task_queue *queue)
{
    for (const task_queue *each = queues; each; each = each->next) {
        if (each == queue || each->device != queue->device || each->ended == each->queued)
            continue;
        queue_wait *wait = task_create(sizeof *wait, queue, run_queue_wait);
        wait->other = each;
        wait->position = each->queued;
        task_launch(&wait->task);
    }
}

/* ---- Streams */

aclError aclrtCreateStreamWithConfig(aclrtStream *stream, uint32_t priority, uint32_t flags)
{
    ENTER();
    TRY(check_caller());
    if (priority > 7 || flags > (ACL_STREAM_FAST_LAUNCH | ACL_STREAM_FAST_SYNC))
        return fail(ACL_ERROR_RT_PARAM_INVALID, "a bad priority or flag");
    if (current_device()->streams >= MOST_STREAMS)
        return fail(ACL_ERROR_RT_NO_STREAM_RESOURCE, "the device has no more streams");
    mock.allocations++;
    *stream = create_queue(false);
    return ACL_SUCCESS;
}

aclError aclrtSetStreamFailureMode(aclrtStream stream, uint64_t mode)
{
    task_queue *queue;

    ENTER();
    TRY(find_queue(stream, &queue));
    if (queue->has_failure_mode)
        misuse("a stream's failure mode was set twice");
    queue->has_failure_mode = true;
    queue->device->stops_on_failure |= mode == ACL_STOP_ON_FAILURE;
    return ACL_SUCCESS;
}

static aclError check_not_captured(const task_queue *queue)
{
    return queue->is_captured ? fail(ACL_ERROR_RT_STREAM_CAPTURED, "the stream is being captured")
                              : ACL_SUCCESS;
}

aclError aclrtStreamQuery(aclrtStream stream, aclrtStreamStatus *status)
{
    task_queue *queue;

    ENTER();
    TRY(find_on_any_device(stream, &queue));
    TRY(check_not_captured(queue));
    TRY(check_not_stopped(queue->device));
    *status =
        queue->ended == queue->queued ? ACL_STREAM_STATUS_COMPLETE : ACL_STREAM_STATUS_NOT_READY;
    return ACL_SUCCESS;
}

aclError synchronize(task_queue *queue, int32_t timeout_ms)
{
    const uint64_t position = queue->queued, aborts = queue->aborts;
    const int64_t deadline = deadline_in(timeout_ms);

    TRY(check_not_captured(queue));
    mock.synchronizations++;
    while (queue->ended < position)
        if (!await_change(deadline))
            return fail(ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, "the stream's tasks have not ended");
    if (queue->aborts != aborts)
        return fail(ACL_ERROR_RT_STREAM_ABORT, "the stream was aborted");
    TRY(check_not_stopped(queue->device));
    const aclError failure = queue->failure;
    queue->failure = ACL_SUCCESS;
    return failure ? fail(failure, "a task has failed") : ACL_SUCCESS;
}

aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t timeout_ms)
{
    task_queue *queue;

    ENTER();
    TRY(check_caller());
    TRY(find_queue(stream, &queue));
    if (timeout_ms <= 0 && timeout_ms != FOREVER)
        return fail(ACL_ERROR_RT_PARAM_INVALID, "a bad timeout");
    return synchronize(queue, timeout_ms);
}

aclError aclrtSynchronizeStream(aclrtStream stream)
{
    return aclrtSynchronizeStreamWithTimeout(stream, FOREVER);
}

aclError aclrtSynchronizeDevice(void)
{
    ENTER();
    TRY(check_caller());
    for (task_queue *each = queues; each; each = each->next)
        if (each->device == current_device() && !each->is_destroyed)
            TRY(synchronize(each, FOREVER));
    return ACL_SUCCESS;
}

static aclError find_created_queue(aclrtStream stream, task_queue **queue)
{
    TRY(check_caller());
    return stream ? find_queue(stream, queue)
                  : fail(ACL_ERROR_RT_PARAM_INVALID, "the stream is NULL");
}

static void abort_queue(task_queue *queue)
{
    queue->aborts++;
    cancel_tasks(queue);
    while (is_aborting(queue))
        await_change(FOREVER);
}

aclError aclrtStreamAbort(aclrtStream stream)
{
    task_queue *queue;

    ENTER();
    TRY(find_created_queue(stream, &queue));
    if (chip() < CHIP_A2)
        return fail(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "this chip cannot abort a stream");
    abort_queue(queue);
    return ACL_SUCCESS;
}

static void destroy_queue(task_queue *queue, bool waits)
{
    queue->is_destroyed = true;
    if (waits)
        synchronize(queue, FOREVER);
    abort_queue(queue);
    queue->device->streams--;
}

static aclError destroy_stream(aclrtStream stream, bool waits)
{
    task_queue *queue;

    ENTER();
    TRY(find_created_queue(stream, &queue));
    destroy_queue(queue, waits);
    return ACL_SUCCESS;
}

aclError aclrtDestroyStream(aclrtStream stream)
{
    return destroy_stream(stream, true);
}

aclError aclrtDestroyStreamForce(aclrtStream stream)
{
    return destroy_stream(stream, false);
}

/* The last reference takes the context and its streams with it. */
aclError aclrtResetDevice(int32_t device)
{
    ENTER();
    npu *self = device_at(device);
    if (!self || self->references == 0)
        return fail(ACL_ERROR_RT_INVALID_DEVICEID, "the device has not been set");
    if (--self->references > 0)
        return ACL_SUCCESS;
    for (task_queue *each = queues; each; each = each->next)
        if (each->device == self && !each->is_destroyed)
            destroy_queue(each, true);
    self->stops_on_failure = false;
    self->failure = ACL_SUCCESS;
    return ACL_SUCCESS;
}

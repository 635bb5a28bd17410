/* Events. A record is a task, so an abort can drop it, and then it is never reached. */
#include "capture.h"
#include "stream.h"

#include <stdlib.h>

enum { MOST_EVENTS = 65536 };

/* One aclrtRecordEvent, which outlives the event's next record while a task refers to it. */
typedef struct record {
    int references;
    bool is_reached, is_captured;
} record;

/* Never freed, so that a use after its destruction is seen. */
typedef struct event_state {
    npu *device;
    uint32_t flags;
    record *latest; /* NULL once it is destroyed */
    struct event_state *next;
} event_state;

typedef struct record_task {
    task task;
    record *record;
} record_task;

static event_state *events;

static void release(record *self)
{
    if (self && --self->references == 0)
        free(self);
}

static void set_latest(event_state *self, record latest)
{
    release(self->latest);
    self->latest = zeroed(sizeof latest);
    *self->latest = latest;
    self->latest->references = 1;
}

static event_state *state_of(aclrtEvent event)
{
    event_state *self = event;

    if (!self || !self->latest)
        misuse("an event is NULL, or was used after its destruction");
    return self;
}

aclError aclrtCreateEventExWithFlag(aclrtEvent *event, uint32_t flags)
{
    ENTER();
    TRY(check_caller());
    if (!flags ||
        flags & ~(ACL_EVENT_SYNC | ACL_EVENT_CAPTURE_STREAM_PROGRESS | ACL_EVENT_TIME_LINE))
        return fail(ACL_ERROR_RT_PARAM_INVALID, "a bad flag");
    if (current_device()->events == MOST_EVENTS)
        return fail(ACL_ERROR_RT_NO_EVENT_RESOURCE, "the device has no more events");
    event_state *self = zeroed(sizeof *self);
    *self = (event_state){current_device(), flags, .next = events};
    set_latest(self, (record){.is_reached = true});
    self->device->events++;
    mock.allocations++;
    *event = events = self;
    return ACL_SUCCESS;
}

aclError aclrtDestroyEvent(aclrtEvent event)
{
    ENTER();
    TRY(check_caller());
    event_state *self = state_of(event);
    release(self->latest);
    self->latest = NULL;
    self->device->events--;
    return ACL_SUCCESS;
}

static void release_record(task *self)
{
    release(((record_task *)self)->record);
}

static void launch_on_record(task_queue *queue, void (*run)(task *self), record *target)
{
    record_task *self = task_create(sizeof *self, queue, run);

    self->task.destroy = release_record;
    self->record = target;
    target->references++;
    task_launch(&self->task);
}

static void run_record(task *self)
{
    ((record_task *)self)->record->is_reached = true;
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream stream)
{
    task_queue *queue;

    ENTER();
    TRY(find_open_queue(stream, &queue));
    event_state *self = state_of(event);
    if (self->device != queue->device)
        return fail(ACL_ERROR_RT_STREAM_CONTEXT, "the event is of another device");
    set_latest(self, (record){.is_captured = queue->is_captured});
    launch_on_record(queue, run_record, self->latest);
    return ACL_SUCCESS;
}

static void run_wait(task *self)
{
    while (!((record_task *)self)->record->is_reached && task_await_change(self))
        continue;
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent event)
{
    task_queue *queue;

    ENTER();
    TRY(find_open_queue(stream, &queue));
    const event_state *self = state_of(event);
    if (!(self->flags & ACL_EVENT_SYNC))
        return fail(ACL_ERROR_RT_PARAM_INVALID, "the event lacks ACL_EVENT_SYNC");
    if (self->latest->is_captured ? !is_capturing(queue->device) : queue->is_captured)
        return fail(ACL_ERROR_RT_CAPTURE_DEPENDENCY, "a wait would cross a capture's boundary");
    queue->is_captured = self->latest->is_captured;
    launch_on_record(queue, run_wait, self->latest);
    return ACL_SUCCESS;
}

static aclError check_queryable(const event_state *self)
{
    TRY(check_not_stopped(self->device));
    return self->latest->is_captured
               ? fail(ACL_ERROR_RT_EVENT_CAPTURED, "the event was recorded in a capture")
               : ACL_SUCCESS;
}

aclError aclrtSynchronizeEvent(aclrtEvent event)
{
    ENTER();
    TRY(check_caller());
    const event_state *self = state_of(event);
    TRY(check_queryable(self));
    record *awaited = self->latest;
    mock.synchronizations++;
    awaited->references++;
    while (!awaited->is_reached && !self->device->failure)
        await_change(FOREVER);
    release(awaited);
    return check_not_stopped(self->device);
}

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus *status)
{
    ENTER();
    TRY(check_context());
    const event_state *self = state_of(event);
    TRY(check_queryable(self));
    *status = self->latest->is_reached && !mock.events_lag ? ACL_EVENT_RECORDED_STATUS_COMPLETE
                                                           : ACL_EVENT_RECORDED_STATUS_NOT_READY;
    return ACL_SUCCESS;
}

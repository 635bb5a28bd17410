#include "device/device.h"

#include "base/inlining.h"
#include "base/process.h"

#include <stdlib.h>

/* Under the process lock. */
static weft_device_event *spare_events[WEFT_MAX_DEVICES];
static weft_device_fence *spare_fences[WEFT_MAX_DEVICES];

weft_status weft_device_check_number(int device)
{
    if (device >= 0)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID, "device is %d, but must be an accelerator's", device);
}

weft_status weft_device_open(const weft_device_ops *ops, int device)
{
    int count;

    WEFT_TRY(weft_device_check_number(device));
    const weft_status status = ops->start(&count);
    if (status == WEFT_ERR_FORKED)
        return status;
    if (status != WEFT_OK)
        return weft_fail(WEFT_ERR_INVALID, "device is %d, but there is no %s: %s", device,
                         ops->noun, weft_last_error());
    count = count < WEFT_MAX_DEVICES ? count : WEFT_MAX_DEVICES;
    if (device >= count)
        return weft_fail(WEFT_ERR_INVALID, "device is %d, but this process sees %d %ss", device,
                         count, ops->noun);
    return ops->open(device);
}

static weft_status check_pointer(weft_device_stream stream, const void *data)
{
    bool capturing;
    int owner;

    WEFT_TRY(stream.ops->locate_pointer(stream, data, &owner));
    if (owner == stream.device || owner == WEFT_ANY_DEVICE)
        return WEFT_OK;
    if (owner != WEFT_UNKNOWN_MEMORY)
        return weft_fail(WEFT_ERR_INVALID, "a buffer is on %s %d, but its stream on %s %d",
                         stream.ops->noun, owner, stream.ops->noun, stream.device);
    /* Memory that a graph allocates does not exist during the capture. */
    WEFT_TRY(stream.ops->is_capturing(stream, &capturing));
    if (capturing)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID,
                     "a buffer's stream is on %s, but %s knows no memory there at %p",
                     stream.ops->a_noun, stream.ops->name, data);
}

WEFT_SLOW_PATH weft_status weft_device_check_pointer(weft_device_stream stream, const void *data)
{
    return WEFT_ENTERED(stream, check_pointer(stream, data));
}

weft_status weft_event_acquire(weft_device_stream on, weft_device_event **event)
{
    weft_process_lock();
    if ((*event = spare_events[on.device]))
        spare_events[on.device] = (*event)->next;
    weft_process_unlock();
    if (*event)
        return WEFT_OK;

    weft_device_event *made = weft_calloc(sizeof *made, "an event");
    if (!made)
        return WEFT_ERR_RESOURCE;
    *made = (weft_device_event){on.ops, on.device};
    const weft_status status = WEFT_ON_DEVICE(on, create_event, &made->handle);
    if (status == WEFT_OK)
        *event = made;
    else
        free(made);
    return status;
}

/* Recording the event again does not affect a stream that already waits for it. */
void weft_event_release(weft_device_event *event)
{
    if (!event)
        return;
    weft_process_lock();
    event->next = spare_events[event->device];
    spare_events[event->device] = event;
    weft_process_unlock();
}

static weft_status record(weft_device_stream stream, weft_device_event *event)
{
    bool capturing;

    WEFT_TRY(stream.ops->is_capturing(stream, &capturing));
    WEFT_TRY(stream.ops->record(stream, event));
    event->captured = capturing;
    return WEFT_OK;
}

weft_status weft_event_record(weft_device_stream stream, weft_device_event *event)
{
    return WEFT_ENTERED(stream, record(stream, event));
}

/* Querying a captured event is an error, and invalidates the capture. */
weft_status weft_event_query(const weft_device_event *event, bool *reached)
{
    *reached = event->captured;
    return event->captured ? WEFT_OK : WEFT_ON_DEVICE(*event, query, reached);
}

weft_status weft_device_order(weft_device_stream earlier, weft_device_stream later)
{
    weft_device_event *event;

    WEFT_TRY(weft_event_acquire(earlier, &event));
    weft_status status = WEFT_ON_DEVICE(earlier, record, event);
    if (status == WEFT_OK)
        status = WEFT_ON_DEVICE(later, wait_event, event);
    weft_event_release(event);
    return status;
}

weft_status weft_device_fence_acquire(weft_device_stream on, weft_device_fence **fence)
{
    for (;;) {
        weft_process_lock();
        if ((*fence = spare_fences[on.device]))
            spare_fences[on.device] = (*fence)->next;
        weft_process_unlock();
        if (*fence)
            return WEFT_OK;
        WEFT_TRY(WEFT_ENTERED(on, on.ops->add_fences(on)));
    }
}

void weft_device_fence_release(weft_device_fence *fence)
{
    fence->ops->reset_fence(fence);
    weft_process_lock();
    fence->next = spare_fences[fence->device];
    spare_fences[fence->device] = fence;
    weft_process_unlock();
}

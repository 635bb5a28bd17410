#include "device/device.h"

#include "base/inlining.h"
#include "base/process.h"

#include <stdlib.h>

static weft_device_event *spare_events[WEFT_MAX_DEVICES]; /* under the process lock */

static weft_status check_pointer(weft_device_stream stream, const void *data)
{
    bool capturing;
    int owner;

    WEFT_TRY(stream.ops->locate_pointer(stream, data, &owner));
    if (owner == stream.device || owner == WEFT_ANY_DEVICE)
        return WEFT_OK;
    if (owner != WEFT_UNKNOWN_MEMORY)
        return weft_fail(WEFT_ERR_INVALID, "a buffer is on GPU %d, but its stream on GPU %d", owner,
                         stream.device);
    /* Memory that a graph allocates does not exist during the capture. */
    WEFT_TRY(stream.ops->is_capturing(stream, &capturing));
    if (capturing)
        return WEFT_OK;
    return weft_fail(WEFT_ERR_INVALID, "a buffer has a %s stream, but %s knows no memory at %p",
                     stream.ops->name, stream.ops->name, data);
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

/* The pool of streams, and their ids. A pooled stream has no thread. Its memory is kept, so using a
 * released stream gives an error for as long as the stream is in the pool. */
#include "stream/stream.h"

#include "base/process.h"

#include <inttypes.h>

/* Under the process lock. */
static weft_list in_use, pools[WEFT_PRIORITY_HIGH + 1];
static int64_t last_id;

weft_status weft_stream_check_request(int device, weft_stream *const *stream)
{
    if (!stream)
        return weft_fail(WEFT_ERR_INVALID, "stream is NULL");
    if (device < WEFT_HOST)
        return weft_fail(WEFT_ERR_INVALID,
                         "device is %d, but must be WEFT_HOST (%d) or an accelerator's", device,
                         WEFT_HOST);
    return WEFT_OK;
}

static weft_stream *take_pooled(int device, weft_priority priority, bool wraps)
{
    weft_process_lock();
    weft_stream *stream = WEFT_ITEM(weft_stream, pools[priority].last);
    while (stream && (stream->native.device != device || stream->wraps != wraps))
        stream = WEFT_ITEM(weft_stream, stream->link.previous);
    if (stream)
        weft_list_remove(&pools[priority], &stream->link);
    weft_process_unlock();
    return stream;
}

/* `native` has a handle only if the stream `wraps` it. */
static weft_status take(weft_device_stream native, bool wraps, weft_priority priority,
                        weft_stream_owner owner, weft_stream **out)
{
    const bool owns_native = native.device != WEFT_HOST && !wraps;
    weft_stream *stream = take_pooled(native.device, priority, wraps);

    *out = NULL;
    if (owns_native && stream)
        native = stream->native;
    else if (owns_native)
        WEFT_TRY(WEFT_ON_DEVICE(native, create_stream, priority, &native.handle));
    if (!stream && !(stream = weft_calloc(sizeof *stream, "a stream")))
        return WEFT_ERR_RESOURCE;

    weft_process_lock();
    *stream = (weft_stream){.id = owns_native ? (int64_t)(uintptr_t)native.handle : ++last_id,
                            .priority = priority,
                            .generation = weft_process_generation(),
                            .owner = owner,
                            .native = native,
                            .wraps = wraps,
                            .flag = stream->flag,
                            .flag_value = atomic_load(&stream->flag_value),
                            .flag_target = atomic_load(&stream->flag_target),
                            .lock = PTHREAD_MUTEX_INITIALIZER};
    weft_list_append(&in_use, &stream->link);
    *out = stream;
    weft_process_unlock();
    return WEFT_OK;
}

weft_status weft_stream_open(const weft_device_ops *ops, int device, weft_priority priority,
                             weft_stream_owner owner, weft_stream **stream)
{
    WEFT_TRY(weft_stream_check_request(device, stream));
    if ((unsigned)priority > WEFT_PRIORITY_HIGH)
        return weft_fail(WEFT_ERR_INVALID, "priority is %d, which is no weft_priority",
                         (int)priority);
    return take((weft_device_stream){ops, device}, false, priority, owner, stream);
}

weft_status weft_stream_wrap(weft_device_stream native, weft_stream_owner owner,
                             weft_stream **stream)
{
    weft_priority priority;

    WEFT_TRY(weft_stream_check_request(native.device, stream));
    WEFT_TRY(WEFT_ON_DEVICE(native, inspect_stream, &priority));
    return take(native, true, priority, owner, stream);
}

void weft_stream_recycle(weft_stream *stream)
{
    weft_process_lock();
    weft_list_remove(&in_use, &stream->link);
    weft_list_append(&pools[stream->priority], &stream->link);
    weft_process_unlock();
}

weft_status weft_stream_from_id(int64_t id, weft_stream **stream)
{
    if (!stream)
        return weft_fail(WEFT_ERR_INVALID, "stream_from_id: stream is NULL");

    weft_process_lock();
    weft_stream *found = WEFT_ITEM(weft_stream, id > 0 ? in_use.last : NULL);
    while (found && atomic_load(&found->id) != id)
        found = WEFT_ITEM(weft_stream, found->link.previous);
    weft_process_unlock();

    *stream = found;
    if (!found)
        return weft_fail(WEFT_ERR_INVALID,
                         "stream_from_id: no stream has the id %" PRId64 "; was it released?", id);
    return weft_in("stream_from_id", weft_stream_check(found));
}

weft_status weft_stream_acquire_on(const weft_device_ops *ops, int device, weft_priority priority,
                                   weft_stream **stream)
{
    return weft_in("stream_acquire",
                   weft_stream_open(ops, device, priority, (weft_stream_owner){0}, stream));
}

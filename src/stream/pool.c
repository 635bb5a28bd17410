/* The pool of streams, and their ids. A stream in the pool has no thread. Its memory is kept, so
 * a pointer used after its release gives an error for as long as the stream lies there. */
#include "stream/stream.h"

#include "base/process.h"

#include <inttypes.h>

/* Under the process lock. */
static weft_stream *in_use, *pools[WEFT_PRIORITY_HIGH + 1];
static int64_t last_id;

weft_status weft_stream_check_request(int device, weft_stream *const *stream)
{
    if (!stream)
        return weft_fail(WEFT_ERR_INVALID, "stream is NULL");
    if (device != WEFT_HOST)
        return weft_fail(WEFT_ERR_INVALID, "device is %d, but only WEFT_HOST (%d) is supported",
                         device, WEFT_HOST);
    return WEFT_OK;
}

static weft_status acquire(int device, weft_priority priority, weft_stream_owner owner,
                           weft_stream **out)
{
    WEFT_TRY(weft_stream_check_request(device, out));
    if ((unsigned)priority > WEFT_PRIORITY_HIGH)
        return weft_fail(WEFT_ERR_INVALID, "priority is %d, which is no weft_priority",
                         (int)priority);

    weft_process_lock();
    weft_stream *stream = pools[priority];
    if (stream)
        pools[priority] = stream->next;
    else
        stream = weft_calloc(sizeof *stream, "a stream");
    if (stream) {
        *stream = (weft_stream){.id = ++last_id,
                                .priority = priority,
                                .generation = weft_process_generation(),
                                .owner = owner,
                                .lock = PTHREAD_MUTEX_INITIALIZER,
                                .next = in_use};
        in_use = stream;
    }
    weft_process_unlock();
    *out = stream;
    return stream ? WEFT_OK : WEFT_ERR_RESOURCE;
}

void weft_stream_recycle(weft_stream *stream)
{
    weft_stream **link = &in_use;

    weft_process_lock();
    while (*link != stream)
        link = &(*link)->next;
    *link = stream->next;
    stream->next = pools[stream->priority];
    pools[stream->priority] = stream;
    weft_process_unlock();
}

weft_status weft_stream_check(const weft_stream *stream)
{
    if (!stream)
        return weft_fail(WEFT_ERR_INVALID, "stream is NULL");
    WEFT_TRY(weft_process_check(stream->generation, "stream"));
    if (atomic_load(&stream->id) == 0 && !weft_stream_is_current(stream))
        return weft_fail(WEFT_ERR_INVALID, "the stream has been released");
    return WEFT_OK;
}

weft_status weft_stream_acquire(int device, weft_priority priority, weft_stream **stream)
{
    return weft_in("stream_acquire",
                   acquire(device, priority, (weft_stream_owner){NULL, NULL}, stream));
}

void weft_stream_release(weft_stream *stream)
{
    if (weft_stream_id(stream) != 0 && !stream->owner.group &&
        stream->generation == weft_process_generation())
        weft_stream_retire(stream, false);
}

weft_status weft_stream_open(weft_priority priority, weft_stream_owner owner, weft_stream **stream)
{
    return acquire(WEFT_HOST, priority, owner, stream);
}

void weft_stream_close(weft_stream *stream)
{
    atomic_store(&stream->closing, true);
    weft_stream_retire(stream, true);
}

int64_t weft_stream_id(const weft_stream *stream)
{
    return stream ? atomic_load(&stream->id) : 0;
}

weft_priority weft_stream_priority(const weft_stream *stream)
{
    return stream ? stream->priority : WEFT_PRIORITY_NORMAL;
}

weft_status weft_stream_from_id(int64_t id, weft_stream **stream)
{
    if (!stream)
        return weft_fail(WEFT_ERR_INVALID, "stream_from_id: stream is NULL");

    weft_process_lock();
    weft_stream *found = id > 0 ? in_use : NULL;
    while (found && atomic_load(&found->id) != id)
        found = found->next;
    weft_process_unlock();

    *stream = found;
    if (!found)
        return weft_fail(WEFT_ERR_INVALID,
                         "stream_from_id: no stream has the id %" PRId64 "; was it released?", id);
    return weft_in("stream_from_id", weft_stream_check(found));
}

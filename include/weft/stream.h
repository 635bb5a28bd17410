/* Streams: ordered queues of communication calls and of the caller's functions. A host stream works
 * like a CUDA stream, and runs on a thread. */
#ifndef WEFT_STREAM_H
#define WEFT_STREAM_H

#include <weft/buffer.h>
#include <weft/work.h>

/* The device number of host memory. An accelerator's devices count from 0; see gpu.h. */
#define WEFT_HOST (-1)

/* The most entries that may be queued on one stream. */
#define WEFT_MAX_QUEUED 65536

/* The most distinct streams among the buffers of one call. */
#define WEFT_MAX_CALL_STREAMS 32

/* A normal stream's thread has a nice value two above that of the first thread to queue on it, so
 * it yields when cores are short. A high-priority stream's thread keeps that nice value. From Linux
 * 6.12 on it also gets the shortest time slice, so it preempts computation when it wakes. Neither
 * needs privileges. On a GPU, the two are CUDA's default and greatest priority. An NPU has no
 * priorities. */
typedef enum weft_priority { WEFT_PRIORITY_NORMAL = 0, WEFT_PRIORITY_HIGH } weft_priority;

/* Takes a stream from the pool of `device` and `priority`, for exclusive use until its release. */
WEFT_API weft_status weft_stream_acquire(int device, weft_priority priority, weft_stream **stream);

/* Returns at once. The stream finishes what is queued, then goes back to its pool. A group's
 * streams belong to the group: releasing one does nothing. */
WEFT_API void weft_stream_release(weft_stream *stream);

/* A positive id that no other stream of this process ever has; 0 for NULL. The exception is a
 * stream that weft made on an accelerator: its id is the native stream, which the pool reuses. */
WEFT_API int64_t weft_stream_id(const weft_stream *stream);

/* Finds a stream by its id. Fails once the stream has been released. */
WEFT_API weft_status weft_stream_from_id(int64_t id, weft_stream **stream);

WEFT_API weft_priority weft_stream_priority(const weft_stream *stream);

/* WEFT_HOST for NULL. */
WEFT_API int weft_stream_device(const weft_stream *stream);

/* Returns WEFT_OK, or a failure: that of a weft call, or one made with weft_set_error. */
typedef weft_status weft_function(void *context);

/* Queues `function`. If `work` is not NULL it gets a handle, which ends after the function has run
 * or been skipped.
 *
 * Errors are sticky: the stream keeps the failure of a function, of a collective on it, or of work
 * that it waited for. Until weft_stream_wait has returned that error, the stream skips its
 * functions and fails its weft_stream_record handles, so calls on its buffers are refused on every
 * rank.
 *
 * On an accelerator the function runs on the host while the native stream waits, so it must not
 * wait for that stream or for the whole device. */
WEFT_API weft_status weft_stream_run(weft_stream *stream, weft_function *function, void *context,
                                     weft_work **work);

/* Gives a handle that ends when everything queued so far has ended, like recording an event. */
WEFT_API weft_status weft_stream_record(weft_stream *stream, weft_work **work);

/* Makes later entries of the stream wait for `work`. Returns at once; the caller keeps its
 * handle. */
WEFT_API weft_status weft_stream_wait_for(weft_stream *stream, weft_work *work);

/* Waits for everything queued so far, then returns and clears the sticky error, if any. After
 * `timeout_ms` it returns WEFT_ERR_TIMEOUT and the stream keeps running. 0 means the default
 * timeout. On a group's stream, 0 means the group's timeout, and only time in functions counts.
 *
 * The wait also fails, with the stream still running, if it would deadlock (see weft_work_wait), or
 * if a function still holds a group's stream a second after the group broke. The latter returns the
 * group's first cause. */
WEFT_API weft_status weft_stream_wait(weft_stream *stream, uint64_t timeout_ms);

#endif

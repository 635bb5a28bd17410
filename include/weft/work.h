/* Work handles, like MPI's requests: an operation in flight, or a point in a stream. */
#ifndef WEFT_WORK_H
#define WEFT_WORK_H

#include <weft/status.h>

/* A handle may be used from any thread, and may outlive its group or stream. */
typedef struct weft_work weft_work;

/* Whether the work has ended, with or without success. Work progresses without polls or waits. */
WEFT_API bool weft_work_done(const weft_work *work);

/* Waits for the work, returns its status and, on failure, sets this thread's last error.
 *
 * After `timeout_ms` it returns WEFT_ERR_TIMEOUT and the work continues. With 0, a wait for a point
 * in a stream has the timeout of weft_stream_wait. A group's call always ends at its own timeout or
 * when the group breaks, even if queued behind a function, and does not touch its buffers
 * afterwards.
 *
 * With a timeout of 0, the wait may itself run the group's small calls up to this one, once all
 * ranks have reached them.
 *
 * If a stream's function waits for work that is queued behind it, directly or through other streams
 * and calls, the wait returns WEFT_ERR_INVALID within about 0.1 s, and the work continues. */
WEFT_API weft_status weft_work_wait(weft_work *work, uint64_t timeout_ms);

/* The sender of the message that the work's first receive got, once the work has ended; else -1. */
WEFT_API int weft_work_sender(const weft_work *work);

/* `message` is empty on success and valid during the call. */
typedef void weft_callback(void *context, weft_status status, const char *message);

/* Runs `callback` once the work has ended, on one of weft's threads, so it may make blocking calls.
 *
 * Collectives match across ranks as if each callback had run where it was attached, whenever it
 * really runs. A collective does not wait for other callbacks if all ranks make it from the same
 * callback function, or all from outside callbacks; docs/collectives.md has the details. Sends and
 * receives are not ordered in this way: they match in the order in which they start.
 *
 * Callbacks start in the order in which their work ended, each when the previous one has returned.
 * So that no callback can block the others, the next also starts when the previous one has run for
 * half a second, or when its collective must wait for an earlier callback. A callback attached
 * inside another runs on another thread, so the outer one may wait for it. */
WEFT_API weft_status weft_work_on_done(weft_work *work, weft_callback *callback, void *context);

/* Like weft_work_on_done, for a callback that only reports completion, by freeing memory or
 * completing a future for instance. Collectives never wait for such a callback, so it should make
 * collectives only through a continuation (continuation.h). */
WEFT_API weft_status weft_work_notify(weft_work *work, weft_callback *callback, void *context);

/* Releases the handle. This never cancels the work: buffers stay in use until the work ends. */
WEFT_API void weft_work_release(weft_work *work);

#endif

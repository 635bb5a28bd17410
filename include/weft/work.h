/* Work handles: an operation in flight, or a point in a stream. */
#ifndef WEFT_WORK_H
#define WEFT_WORK_H

#include <weft/status.h>

/* A handle may be used from any thread, and may outlive its group or stream. */
typedef struct weft_work weft_work;

/* Whether the work has ended, well or not. Work advances without being polled or waited for. */
WEFT_API bool weft_work_done(const weft_work *work);

/* Waits for the work, returns its status and, on failure, sets this thread's last error.
 *
 * After `timeout_ms` it returns WEFT_ERR_TIMEOUT and the work goes on. With 0, a point in a stream
 * is bounded as weft_stream_wait is. A group's call always ends at its timeout or when the group
 * breaks, even behind a function, and does not touch its buffers afterwards.
 *
 * A stream's function that waits for work queued behind it, directly or through other streams and
 * calls, gets WEFT_ERR_INVALID within about 0.1 s, and the work goes on. */
WEFT_API weft_status weft_work_wait(weft_work *work, uint64_t timeout_ms);

/* The rank whose message the work's first receive got, once the work has ended; or else -1. */
WEFT_API int weft_work_sender(const weft_work *work);

/* `message` is empty on success and valid during the call. */
typedef void weft_callback(void *context, weft_status status, const char *message);

/* Runs `callback` once the work has ended, on a thread of weft's, so it may make blocking calls.
 *
 * Collectives pair up across ranks as if each callback had run where it was attached, whenever it
 * really runs. Ranks that make a call from the same function, or all from outside callbacks, do not
 * wait for other callbacks first; docs/collectives.md has the details. Sends and receives are not
 * ordered in this way: they match in the order in which they start.
 *
 * Callbacks start in the order their work ended, each when the last has returned. So that none can
 * block the others, the next also starts when the last has run for half a second, or when its
 * collective must wait for an earlier callback. Those attached from inside a callback get another
 * thread, so the outer one may wait for them. */
WEFT_API weft_status weft_work_on_done(weft_work *work, weft_callback *callback, void *context);

/* The same for a callback that only passes the news on, by freeing memory or completing a future
 * for instance. Other collectives never wait for it, so it should make its own only through a
 * continuation (continuation.h). */
WEFT_API weft_status weft_work_notify(weft_work *work, weft_callback *callback, void *context);

/* Gives up the handle. It never cancels: buffers stay in use until the work ends. */
WEFT_API void weft_work_release(weft_work *work);

#endif

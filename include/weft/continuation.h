/* Continuations order the collectives that callbacks of another library's futures make, as
 * weft_work_on_done does for weft's callbacks (see work.h). Create a continuation where the
 * callback is attached, and later run the callback through it, on any thread. */
#ifndef WEFT_CONTINUATION_H
#define WEFT_CONTINUATION_H

#include <weft/stream.h>

typedef struct weft_continuation weft_continuation;

/* Reserves a position in the order of collectives, after everything that this thread has called or
 * attached. `name` identifies the callback's function, and should be the same on all ranks. `after`
 * is optional: the work that must have ended before the callback runs. */
WEFT_API weft_status weft_continuation_create(const char *name, weft_work *after,
                                              weft_continuation **continuation);

/* Calls `function` on this thread and returns its status. The function's collectives, and the
 * callbacks that it attaches, take the continuation's position. */
WEFT_API weft_status weft_continuation_run(weft_continuation *continuation, weft_function *function,
                                           void *context);

/* Releases the position. Call it once the callback has run or never will, because later collectives
 * may wait until then. NULL is ignored. */
WEFT_API void weft_continuation_release(weft_continuation *continuation);

#endif

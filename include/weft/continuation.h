/* Continuations give the callbacks of another library's futures the order that weft_work_on_done
 * gives weft's own (see work.h). Make one where the callback is attached, and run the callback
 * through it, on whichever thread. */
#ifndef WEFT_CONTINUATION_H
#define WEFT_CONTINUATION_H

#include <weft/stream.h>

typedef struct weft_continuation weft_continuation;

/* Takes a place in the order of collectives, after all that this thread has called or attached.
 * `name` stands for the callback's function, and should be the same on all ranks. `after` is
 * optional: the work that must have ended before the callback runs. */
WEFT_API weft_status weft_continuation_create(const char *name, weft_work *after,
                                              weft_continuation **continuation);

/* Calls `function` on this thread and returns its status. The collectives that it makes, and the
 * callbacks that it attaches, go in the continuation's place. */
WEFT_API weft_status weft_continuation_run(weft_continuation *continuation, weft_function *function,
                                           void *context);

/* Gives up the place, once the callback has run or never will. Until then, later collectives may
 * wait for it. NULL is ignored. */
WEFT_API void weft_continuation_release(weft_continuation *continuation);

#endif

/* Staging buffers, for bindings whose data is not contiguous or needs converting. */
#ifndef WEFT_STAGING_H
#define WEFT_STAGING_H

#include <weft/stream.h>

/* Attaches two copy functions to this thread's next call of collectives.h or p2p.h. They run with
 * that call in the group's order, so the call sees the results of earlier collectives, and later
 * collectives see its results.
 *
 * `copy_in` runs once the earlier work on the group's stream has ended; if it fails, this rank
 * refuses the call. `copy_out` runs after a collective has succeeded and before its handle ends; if
 * it fails, the group breaks. Either may be NULL, and may run on the calling thread or the stream's
 * thread. They must not use the group. `context` must stay valid until the call has ended.
 *
 * Calls on a GPU take neither function, and sends and receives take no `copy_out`. Passing two
 * NULLs detaches both. */
WEFT_API void weft_stage_next_call(weft_function *copy_in, weft_function *copy_out, void *context);

#endif

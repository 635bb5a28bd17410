/* Staging buffers, for bindings whose data is not contiguous or needs converting. */
#ifndef WEFT_STAGING_H
#define WEFT_STAGING_H

#include <weft/stream.h>

/* Puts two copies into the group's order, around this thread's next call of collectives.h or p2p.h.
 * So the call sees the results of earlier collectives, and later ones see its own.
 *
 * `copy_in` runs once the earlier work on the group's stream has ended; its failure refuses the
 * call. `copy_out` runs once a collective has succeeded, and before its handle ends; its failure
 * breaks the group. Either may be NULL, and may run on the calling thread or on the stream's. They
 * must not use the group. `context` must last until the call has ended.
 *
 * Buffers on a GPU take neither, and sends and receives no `copy_out`. Two NULLs withdraw both. */
WEFT_API void weft_stage_next_call(weft_function *copy_in, weft_function *copy_out, void *context);

#endif

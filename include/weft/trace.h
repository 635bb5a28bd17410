/* The flight recorder, which always holds this process's latest calls and computations. */
#ifndef WEFT_TRACE_H
#define WEFT_TRACE_H

#include <weft/status.h>

/* Writes the recorder to `folder` (NULL: WEFT_TRACE) in the Chrome trace format, as
 * weft-<job>-rank<r>.json, and merges the ranks' files in that folder into weft-<job>.json. When
 * WEFT_TRACE is set, a failed collective or transfer, or an abort, does this automatically. */
WEFT_API weft_status weft_trace_write(const char *folder);

/* Records a computation of the caller's, from now until weft_trace_end gets the returned number.
 * The first 23 bytes of `name` are kept. */
WEFT_API uint64_t weft_trace_begin(const char *name);
WEFT_API void weft_trace_end(uint64_t span);

#endif

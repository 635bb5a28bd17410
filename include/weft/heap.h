/* Keeping the process's resident memory near what it has in use. An allocator holds on to freed
 * blocks, and under large aligned ones, such as tensors, its heap grows to a multiple of the use.
 *
 * Sizes here are of private resident memory: RssAnon in /proc/self/status. */
#ifndef WEFT_HEAP_H
#define WEFT_HEAP_H

#include <weft/status.h>

/* Has the allocator return its free pages to the system: glibc's, jemalloc, tcmalloc or mimalloc.
 * With `workspaces`, it first frees those that attention and matrix products keep between calls.
 * `resident_bytes` (optional) gets what remains. */
WEFT_API weft_status weft_heap_trim(bool workspaces, size_t *resident_bytes);

/* From now on the allocator returns its free pages before an allocation takes the process past
 * `bytes`. No allocation fails for it: if more than that is in use, the limit rises to the most
 * that has been. No setting of the allocator changes. A later call replaces the limit, and SIZE_MAX
 * lifts it.
 *
 * The allocations that it watches are weft's workspaces, and the calls of posix_memalign in the
 * loaded libraries whose file name is `library` (optional), such as "libc10.so". For that it
 * redirects their imports of posix_memalign and free, until the limit is replaced or lifted. */
WEFT_API weft_status weft_heap_limit(size_t bytes, const char *library);

/* Finds the peak of resident memory over a stretch of the program, and leaves VmHWM alone. A thread
 * samples it every millisecond, and so does a limit at each large allocation and free. */
typedef struct weft_heap_meter weft_heap_meter;

WEFT_API weft_status weft_heap_meter_start(weft_heap_meter **meter);

/* Frees the meter, and returns the peak. Ignores NULL.
 *
 * `buffer_bytes` (optional) gets the most that came and went between two allocations that a limit
 * watched, as an operator's own buffer does. A limit cannot see that coming, so leave room for it.
 */
WEFT_API size_t weft_heap_meter_stop(weft_heap_meter *meter, size_t *buffer_bytes);

/* Adds up the blocks that this thread gets from now on through the library that a limit watches,
 * until it frees them. A thread has one tally at a time. */
WEFT_API weft_status weft_heap_tally_start(void);

/* What they take now, and the most since the last reading. Both are 0 without a tally. */
WEFT_API weft_status weft_heap_tally_read(size_t *bytes, size_t *peak_bytes);

WEFT_API void weft_heap_tally_stop(void);

#endif

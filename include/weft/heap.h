/* Keeps the process's resident memory close to the memory in use. An allocator holds on to freed
 * blocks, and with large aligned blocks, such as tensors, its heap grows to a multiple of the use.
 *
 * Sizes here are of private resident memory: RssAnon in /proc/self/status. */
#ifndef WEFT_HEAP_H
#define WEFT_HEAP_H

#include <weft/status.h>

/* Makes the allocator (glibc's, jemalloc, tcmalloc or mimalloc) return its free pages to the
 * system. With `workspaces`, first frees the scratch memory that attention and matrix products
 * cache between calls. `resident_bytes` (optional) gets the resident size afterwards. */
WEFT_API weft_status weft_heap_trim(bool workspaces, size_t *resident_bytes);

/* Sets a soft limit: the allocator returns its free pages before an allocation takes the process
 * past `bytes`. No allocation fails because of the limit. If more than `bytes` is in use, the limit
 * rises to the peak use. No allocator setting changes. A later call replaces the limit, and
 * SIZE_MAX lifts it.
 *
 * The limit watches weft's workspaces, and the calls of posix_memalign in loaded libraries whose
 * file name is `library` (optional), such as "libc10.so". It redirects those libraries' imports of
 * posix_memalign and free until it is replaced or lifted. */
WEFT_API weft_status weft_heap_limit(size_t bytes, const char *library);

/* A meter finds the peak resident memory between its start and stop, without resetting VmHWM. It
 * samples every millisecond, and at each large allocation and free that a limit watches. */
typedef struct weft_heap_meter weft_heap_meter;

WEFT_API weft_status weft_heap_meter_start(weft_heap_meter **meter);

/* Frees the meter, and returns the peak. Ignores NULL.
 *
 * `buffer_bytes` (optional) gets the most memory that was allocated and freed again between two
 * watched allocations, such as an operator's internal buffer. A limit cannot anticipate such
 * memory, so leave room for it. */
WEFT_API size_t weft_heap_meter_stop(weft_heap_meter *meter, size_t *buffer_bytes);

/* Starts a tally: the total size of the unfreed blocks that this thread allocates from now on
 * through the library that a limit watches. A thread has one tally at a time. */
WEFT_API weft_status weft_heap_tally_start(void);

/* Gives the tally's total, and its peak since the last read. Both are 0 without a tally. */
WEFT_API weft_status weft_heap_tally_read(size_t *bytes, size_t *peak_bytes);

WEFT_API void weft_heap_tally_stop(void);

#endif

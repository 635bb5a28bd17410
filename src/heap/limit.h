/* The limit on resident memory, for weft's own large allocations. Thread-safe. */
#ifndef WEFT_HEAP_LIMIT_H
#define WEFT_HEAP_LIMIT_H

#include <stddef.h>

/* Makes room for a new block that has not been written yet. Call it without the process lock. */
void weft_limit_make_room(const void *data, size_t bytes);

#endif

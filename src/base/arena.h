/* Many arrays in one allocation. Lay them out once to measure, reserve, and lay them out again. */
#ifndef WEFT_BASE_ARENA_H
#define WEFT_BASE_ARENA_H

#include "base/error.h"
#include "base/numbers.h"
#include "base/pages.h"

#include <stdlib.h>

typedef struct weft_arena {
    char *memory;
    size_t bytes, used;
} weft_arena;

/* Starts on a cache line. NULL where the arena is too small, as when measuring. */
static inline void *weft_arena_take(weft_arena *arena, size_t bytes)
{
    const size_t start = arena->used;

    arena->used += weft_round_up(bytes, WEFT_CACHE_LINE);
    return arena->memory && arena->used <= arena->bytes ? arena->memory + start : NULL;
}

/* Allocates what has been measured, and starts over. The arena must have no memory yet. */
static inline weft_status weft_arena_reserve(weft_arena *arena)
{
    const size_t bytes = weft_max(arena->used, WEFT_CACHE_LINE);

    *arena = (weft_arena){weft_pages_allocate(bytes), bytes};
    if (!arena->memory)
        return weft_fail(WEFT_ERR_RESOURCE, "cannot allocate %zu bytes of workspace", bytes);
    return WEFT_OK;
}

/* The same with weft_calloc's zeros and its alignment. `free` releases `memory`. */
static inline weft_status weft_arena_reserve_zeros(weft_arena *arena, const char *purpose)
{
    *arena = (weft_arena){weft_calloc(arena->used, purpose), arena->used};
    return arena->memory ? WEFT_OK : WEFT_ERR_RESOURCE;
}

#endif

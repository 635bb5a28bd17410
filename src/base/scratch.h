/* An array by rank that lasts for one call. It lies on the stack for a small group, so that its
 * calls allocate nothing, and on the heap for a large one. */
#ifndef WEFT_BASE_SCRATCH_H
#define WEFT_BASE_SCRATCH_H

#include "base/error.h"

#include <stdlib.h>

typedef struct weft_scratch {
    void *heap;
    uint64_t stack[512];
} weft_scratch;

/* `self` needs no initialising, and the bytes get none. NULL as from weft_calloc. */
static inline void *weft_scratch_take(weft_scratch *self, size_t bytes, const char *purpose)
{
    self->heap = bytes > sizeof self->stack ? weft_calloc(bytes, purpose) : NULL;
    return bytes > sizeof self->stack ? self->heap : self->stack;
}

/* Returns `status`. */
static inline weft_status weft_scratch_free(weft_scratch *self, weft_status status)
{
    free(self->heap);
    return status;
}

#endif

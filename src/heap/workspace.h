/* The memory that a computation works in. The process keeps the last of each kind for the next
 * call, because fresh pages would cost as much as a small call. */
#ifndef WEFT_HEAP_WORKSPACE_H
#define WEFT_HEAP_WORKSPACE_H

#include <stddef.h>

typedef enum weft_workspace_kind {
    WEFT_FOR_ATTENTION,
    WEFT_FOR_MATMUL,
    WEFT_WORKSPACE_KINDS,
} weft_workspace_kind;

/* Starts on a cache line, and is the caller's alone. NULL if there is no memory. */
void *weft_workspace_take(weft_workspace_kind kind, size_t bytes);

/* Ignores NULL. */
void weft_workspace_give_back(weft_workspace_kind kind, void *memory);

/* Frees the one that is kept, if any. */
void weft_workspace_free_idle(weft_workspace_kind kind);

#endif

/* Scratch memory for computations. The process caches the last workspace of each kind, because
 * fresh pages would cost as much as a small call. Thread-safe, without a lock. */
#ifndef WEFT_HEAP_WORKSPACE_H
#define WEFT_HEAP_WORKSPACE_H

#include <stddef.h>

typedef enum weft_workspace_kind {
    WEFT_FOR_ATTENTION,
    WEFT_FOR_MATMUL,
    WEFT_FOR_EXPERTS,
    WEFT_WORKSPACE_KINDS,
} weft_workspace_kind;

/* Starts on a cache line, and is the caller's alone. NULL if there is no memory. */
void *weft_workspace_take(weft_workspace_kind kind, size_t bytes);

/* Ignores NULL. */
void weft_workspace_give_back(weft_workspace_kind kind, void *memory);

/* Frees the cached workspace, if any. */
void weft_workspace_free_idle(weft_workspace_kind kind);

#endif

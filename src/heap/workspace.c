#include "heap/workspace.h"

#include "base/error.h"
#include "base/numbers.h"
#include "base/pages.h"
#include "heap/internal.h"
#include "heap/resident.h"

#include <weft/heap.h>

#include <stdatomic.h>
#include <stdlib.h>

typedef struct block {
    size_t bytes;
    _Alignas(WEFT_CACHE_LINE) char memory[];
} block;

static _Atomic(block *) idle[WEFT_WORKSPACE_KINDS];

void *weft_workspace_take(weft_workspace_kind kind, size_t bytes)
{
    block *self = atomic_exchange(&idle[kind], NULL);

    if (!self || self->bytes < bytes) {
        free(self);
        if (!(self = weft_pages_allocate(sizeof *self + bytes)))
            return NULL;
        weft_limit_make_room(self, bytes);
        self->bytes = bytes;
    }
    return self->memory;
}

void weft_workspace_give_back(weft_workspace_kind kind, void *memory)
{
    if (memory)
        free(atomic_exchange(&idle[kind], (block *)((char *)memory - offsetof(block, memory))));
}

void weft_workspace_free_idle(weft_workspace_kind kind)
{
    free(atomic_exchange(&idle[kind], NULL));
}

weft_status weft_heap_trim(bool workspaces, size_t *resident_bytes)
{
    for (int kind = 0; workspaces && kind < WEFT_WORKSPACE_KINDS; kind++)
        weft_workspace_free_idle(kind);
    weft_allocators_find();
    weft_allocators_trim();
    return resident_bytes ? weft_in("heap_trim", weft_resident_read(resident_bytes)) : WEFT_OK;
}

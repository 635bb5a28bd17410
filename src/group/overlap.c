#include "group/overlap.h"

#include "base/dtype.h"
#include "base/numbers.h"

#include <stdlib.h>

typedef struct extent {
    uintptr_t start, end;
    bool is_written;
} extent;

static int by_start(const void *a, const void *b)
{
    const extent *left = a, *right = b;
    return (left->start > right->start) - (left->start < right->start);
}

static extent *add_extents(extent *next, const weft_buffer *blocks, size_t count, bool is_written)
{
    for (size_t i = 0; blocks && i < count; i++) {
        const uintptr_t start = (uintptr_t)blocks[i].data;
        if (blocks[i].count > 0)
            *next++ = (extent){start, start + blocks[i].count * weft_dtype_size(blocks[i].dtype),
                               is_written};
    }
    return next;
}

bool weft_blocks_are_apart(const weft_buffer *written, const weft_buffer *read, size_t count)
{
    extent *extents = malloc(2 * count * sizeof *extents);
    uintptr_t end_of_any = 0, end_of_written = 0;
    bool are_apart = true;

    if (!extents)
        return false;
    const extent *past =
        add_extents(add_extents(extents, written, count, true), read, count, false);
    qsort(extents, (size_t)(past - extents), sizeof *extents, by_start);
    for (const extent *each = extents; each < past && are_apart; each++) {
        are_apart = each->start >= (each->is_written ? end_of_any : end_of_written);
        end_of_any = weft_max(end_of_any, each->end);
        end_of_written = each->is_written ? each->end : end_of_written;
    }
    free(extents);
    return are_apart;
}

/* Counts the blocks that this thread allocates. Without a started tally these do nothing. */
#include "heap/internal.h"

#include "base/error.h"
#include "base/numbers.h"

#include <weft/heap.h>

#include <stdlib.h>

enum { FIRST_CAPACITY = 1024 };

typedef struct entry {
    const void *data; /* NULL: empty */
    size_t bytes;
} entry;

/* A hash table with linear probing, at most half full. */
typedef struct tally {
    entry *entries; /* NULL: this thread has no tally */
    size_t capacity, count;
    size_t in_use, peak;
    bool is_incomplete;
} tally;

static _Thread_local tally own;

/* The block's entry, or the empty one where it belongs. */
static entry *find(const tally *self, const void *data)
{
    size_t slot = (size_t)((uint64_t)(uintptr_t)data * UINT64_C(0x9e3779b97f4a7c15) >> 32);

    for (;; slot++) {
        entry *each = &self->entries[slot & (self->capacity - 1)];
        if (!each->data || each->data == data)
            return each;
    }
}

static bool grow(tally *self)
{
    tally larger = *self;

    larger.capacity = weft_max(2 * self->capacity, FIRST_CAPACITY);
    if (!(larger.entries = weft_calloc(larger.capacity * sizeof(entry), "a tally")))
        return false;
    for (size_t i = 0; i < self->capacity; i++)
        if (self->entries[i].data)
            *find(&larger, self->entries[i].data) = self->entries[i];
    free(self->entries);
    *self = larger;
    return true;
}

void weft_tally_add(const void *data, size_t bytes)
{
    if (!own.entries || !data)
        return;
    weft_tally_remove(data); /* a stale entry remains if another thread freed the block */
    if (2 * own.count >= own.capacity && !grow(&own)) {
        own.is_incomplete = true;
        return;
    }
    *find(&own, data) = (entry){data, bytes};
    own.count++;
    own.in_use += bytes;
    own.peak = weft_max(own.peak, own.in_use);
}

void weft_tally_remove(const void *data)
{
    entry *found = own.entries ? find(&own, data) : NULL;

    if (!found || !found->data)
        return;
    own.count--;
    own.in_use -= found->bytes;
    found->data = NULL;
    /* The gap would hide the entries after it, so they are placed anew. */
    for (size_t slot = (size_t)(found - own.entries) + 1;; slot++) {
        entry *next = &own.entries[slot & (own.capacity - 1)];
        const entry moved = *next;

        if (!moved.data)
            return;
        next->data = NULL;
        *find(&own, moved.data) = moved;
    }
}

weft_status weft_heap_tally_start(void)
{
    if (own.entries)
        return weft_fail(WEFT_ERR_INVALID, "heap_tally_start: this thread has a tally already");
    return grow(&own) ? WEFT_OK : weft_in("heap_tally_start", WEFT_ERR_RESOURCE);
}

weft_status weft_heap_tally_read(size_t *bytes, size_t *peak_bytes)
{
    const char *name = "heap_tally_read";

    if (!bytes || !peak_bytes)
        return weft_fail(WEFT_ERR_INVALID, "%s: %s is NULL", name, bytes ? "peak_bytes" : "bytes");
    if (own.is_incomplete)
        return weft_fail(WEFT_ERR_RESOURCE, "%s: there was no memory to note a block", name);
    *bytes = own.in_use;
    *peak_bytes = own.peak;
    own.peak = own.in_use;
    return WEFT_OK;
}

void weft_heap_tally_stop(void)
{
    free(own.entries);
    own = (tally){0};
}

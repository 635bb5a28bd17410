/* Shared-memory buffers, which the other ranks of a host read without a copy. */
#ifndef WEFT_MEMORY_H
#define WEFT_MEMORY_H

#include <weft/group.h>

/* A blocking collective that gives each rank `bytes` of zeroed, page-aligned memory; the ranks may
 * ask for different sizes. When every rank's `src` lies in its part of one allocation, a large
 * collective of `group` reads `src` in place instead of copying it first. Peers never write the
 * memory. */
WEFT_API weft_status weft_alloc(weft_group *group, size_t bytes, void **memory);

/* Frees this rank's part. This is no collective, and may come after the group is destroyed. */
WEFT_API weft_status weft_free(void *memory);

#endif

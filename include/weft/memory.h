/* Buffers that the ranks of a host read directly. */
#ifndef WEFT_MEMORY_H
#define WEFT_MEMORY_H

#include <weft/group.h>

/* A blocking collective that gives each rank `bytes` of zeroed, page-aligned memory; the ranks may
 * ask for different sizes. When every rank's `src` lies in its part of one allocation, a large
 * collective of `group` reads it where it is instead of copying it first. Peers never write it. */
WEFT_API weft_status weft_alloc(weft_group *group, size_t bytes, void **memory);

/* Frees this rank's part, without the others, before or after its group is destroyed. */
WEFT_API weft_status weft_free(void *memory);

#endif

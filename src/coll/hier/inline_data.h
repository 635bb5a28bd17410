/* The data of a small collective, which rides along with the headers. A host's load is the shares
 * of its ranks, one after the other, or for a reduction their partial result. A rank's share is its
 * src, less the block for itself if no neighbour needs to find that there. */
#ifndef WEFT_COLL_HIER_INLINE_DATA_H
#define WEFT_COLL_HIER_INLINE_DATA_H

#include "coll/hier/partial.h"

/* The most that the loads of all hosts hold together. */
enum { WEFT_MAX_INLINE_TOTAL_BYTES = 128 << 10 };

typedef struct weft_inline_data {
    weft_hier_group *hier;
    const weft_call *call;
    const weft_call_shape *shape;
    weft_partial form;
    size_t all_blocks; /* elements */
} weft_inline_data;

/* False if the call is too large. Ranks with equal headers decide that alike. */
bool weft_inline_plan(weft_inline_data *plan, weft_hier_group *hier, const weft_call *call);

/* A step for all ranks of the host. Their leader gets its load, and every rank its size. */
weft_status weft_inline_pack(const weft_inline_data *plan, char *payload, size_t *bytes);

/* Writes dst from each host's load. It uses up the pointers. */
void weft_inline_unpack(const weft_inline_data *plan, const void **payloads);

#endif

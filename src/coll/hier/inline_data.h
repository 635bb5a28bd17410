/* The data of a small collective, which travels inline with the headers. A host's payload is the
 * concatenation of its ranks' shares or, for a reduction, their partial result. A rank's share is
 * its src, without the block for itself if it is alone on its host. */
#ifndef WEFT_COLL_HIER_INLINE_DATA_H
#define WEFT_COLL_HIER_INLINE_DATA_H

#include "coll/hier/partial.h"

/* The limit on the payloads of all hosts together. */
enum { WEFT_MAX_INLINE_TOTAL_BYTES = 128 << 10 };

typedef struct weft_inline_data {
    weft_hier_group *hier;
    const weft_call *call;
    const weft_call_shape *shape;
    weft_partial form;
    size_t all_blocks; /* elements */
} weft_inline_data;

/* False if the payloads exceed `most_bytes`. Ranks with equal headers decide that alike. */
bool weft_inline_plan(weft_inline_data *plan, weft_hier_group *hier, const weft_call *call,
                      size_t most_bytes);

/* Collective over the host. The leader gets the host's payload, and every rank gets its size. */
weft_status weft_inline_pack(const weft_inline_data *plan, char *payload, size_t *bytes);

/* Writes dst from each host's payload. It advances the pointers. */
void weft_inline_unpack(const weft_inline_data *plan, const void **payloads);

#endif

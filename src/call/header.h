/* The header that ranks compare before any of them writes to its dst. */
#ifndef WEFT_CALL_HEADER_H
#define WEFT_CALL_HEADER_H

#include "call/diagnostics.h"

#include <string.h>

/* The internal status of a call whose headers differ, if some rank made it from a callback. The
 * ranks may merely have reached their calls in different orders. All ranks get this status. */
#define WEFT_UNPAIRED ((weft_status)64)

typedef struct weft_header {
    uint32_t kind : 8, op : 6, on_gpu : 1, has_origin : 1, root : 16;
    uint32_t dtype;
    uint64_t count; /* for all_to_all_v, which has none, the origin */
    /* A hash of the origin and the table. For all_to_all_v: a hash of each (from, to, count) that
     * the rank sends, minus a hash of each that it expects, so that the ranks' digests sum to
     * zero. */
    uint64_t digest;
} weft_header;

weft_header weft_header_of(const weft_call *call, int rank, int size);

static inline bool weft_is_same_call(const weft_header *a, const weft_header *b)
{
    return memcmp(a, b, offsetof(weft_header, digest)) == 0;
}

typedef enum weft_agreement {
    WEFT_AGREED,
    WEFT_HEADERS_DIFFER,
    WEFT_TABLES_DIFFER /* only the tables themselves can say how */
} weft_agreement;

/* Every rank comes to the same result. No header may be a refusal. */
weft_agreement weft_headers_compare(const weft_header *headers, int size);

#endif

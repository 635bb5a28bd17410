/* The state behind a public route. */
#ifndef WEFT_EXPERTS_ROUTE_H
#define WEFT_EXPERTS_ROUTE_H

#include "group/group.h"

#include <weft/experts.h>

/* The arrays are those of weft_route_tables. */
struct weft_route {
    weft_group *group;
    uint64_t sequence; /* of its creation, among the group's collectives */
    size_t tokens, choices, rows;
    weft_span experts;
    size_t sent, received;
    weft_span own_sent, own_received; /* the tokens that stay on this rank */
    int64_t *counts, *matrix, *token_of, *sent_as, *row_of;
};

/* An all-to-all of `count` elements for each token that changes its rank: to the experts' ranks,
 * or `back`. The buffers lack the tokens that stay. `matrix` is scratch, as large as the route's.
 */
weft_status weft_route_exchange(const weft_route *route, bool back, weft_dtype dtype, size_t count,
                                void *outgoing, void *incoming, int64_t *matrix);

/* Whether the sent or received token `index` is among `own`. */
static inline bool weft_route_stays(weft_span own, size_t index)
{
    return index >= own.start && index < own.start + own.count;
}

/* The place of any other in a buffer of that exchange. */
static inline size_t weft_route_place(weft_span own, size_t index)
{
    return index < own.start ? index : index - own.count;
}

#endif

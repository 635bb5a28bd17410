/* The two parts of a collective across hosts, which collectives.c runs. */
#ifndef WEFT_COLL_HIER_ALGORITHMS_H
#define WEFT_COLL_HIER_ALGORITHMS_H

#include "coll/hier/hier_group.h"

/* The size of `records` in weft_hier_group. */
size_t weft_header_exchange_bytes(const weft_topology *topology);

/* Fails with WEFT_DISAGREED if the ranks disagree. `*is_done`: the call's data was inline. */
weft_status weft_header_exchange(weft_hier_group *hier, const weft_call *call, bool *is_done);

/* Takes the place of an exchange, and tells the other hosts `text` without waiting. */
void weft_header_exchange_refuse(weft_hier_group *hier, const char *text);

/* During the last step of a header exchange: a broadcast's root sends its first chunk, instead of
 * only waiting for the last headers. A peer that disagrees discards the chunk. */
weft_status weft_large_send_ahead(weft_hier_group *hier, const weft_call *call);

/* After a header exchange in which the ranks agreed on `call`. */
weft_status weft_large_run(weft_hier_group *hier, const weft_call *call);

#endif

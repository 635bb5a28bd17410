/* The exchange of headers that opens every collective across hosts. */
#ifndef WEFT_COLL_HIER_HEADER_EXCHANGE_H
#define WEFT_COLL_HIER_HEADER_EXCHANGE_H

#include "coll/hier/hier_group.h"

/* The size of `records` in weft_hier_group. */
size_t weft_header_exchange_bytes(const weft_topology *topology);

/* Fails with WEFT_MISMATCHED if the ranks disagree. `*is_done`: the call's data was inline. */
weft_status weft_header_exchange(weft_hier_group *hier, const weft_call *call, bool *is_done);

/* Takes the place of an exchange, and tells the other hosts `text` without waiting. */
void weft_header_exchange_refuse(weft_hier_group *hier, const char *text);

#endif

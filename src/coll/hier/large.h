/* The data of a collective across hosts that is too large to travel with the headers. */
#ifndef WEFT_COLL_HIER_LARGE_H
#define WEFT_COLL_HIER_LARGE_H

#include "coll/hier/hier_group.h"

/* After a header exchange in which the ranks agreed on `call`. */
weft_status weft_large_run(weft_hier_group *hier, const weft_call *call);

#endif

/* Giving a collective its turn: on the calling thread if nothing is queued, else on the stream. */
#ifndef WEFT_GROUP_SUBMIT_H
#define WEFT_GROUP_SUBMIT_H

#include "group/order.h"

/* `call` has been checked. `uses` may be NULL for a call without buffers. */
weft_status weft_group_submit(weft_group *group, weft_call *call, const weft_uses *uses,
                              weft_work **work);

#endif

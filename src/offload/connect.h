/* Making a group's communicators: one of all ranks at the first collective, and one for a pair of
 * ranks at their first transfer. */
#ifndef WEFT_OFFLOAD_CONNECT_H
#define WEFT_OFFLOAD_CONNECT_H

#include "offload/offload.h"

/* Makes the communicator for collectives, unless it exists. Only if it `is_needed` now does this
 * wait for ranks whose first call was a send or receive. */
weft_status weft_gpu_connect(weft_gpu *gpu, bool is_needed);

/* Comes before every send or receive. */
weft_status weft_gpu_begin_transfers(weft_gpu *gpu);

/* Advances the connection with `peer` by a step, without waiting. */
weft_status weft_gpu_connect_pair(weft_gpu *gpu, int peer);

#endif

/* Making a group's communicators: one of all ranks at the first collective, and one for a pair of
 * ranks at their first transfer. */
#ifndef WEFT_OFFLOAD_CONNECT_H
#define WEFT_OFFLOAD_CONNECT_H

#include "offload/offload.h"

/* Makes the communicator for collectives with all other ranks, unless that has been done. If it
 * `is_needed` now, it also waits for ranks that began with a send or receive. */
weft_status weft_gpu_connect(weft_gpu *gpu, bool is_needed);

/* Comes before every send or receive. */
weft_status weft_gpu_begin_transfers(weft_gpu *gpu);

/* Takes the pair with `peer` a step towards having a communicator, without waiting. */
weft_status weft_gpu_connect_pair(weft_gpu *gpu, int peer);

#endif

/* An all-reduce or a reduce as a reduce-scatter and an all-gather. */
#ifndef WEFT_COLL_SHM_REDUCE_SCATTER_ALLGATHER_H
#define WEFT_COLL_SHM_REDUCE_SCATTER_ALLGATHER_H

#include "coll/shm/pipeline.h"

/* Each rank reduces one part of the buffer, and the others only copy that part, so rounding cannot
 * differ between ranks. It overwrites `rounds->sent`. */
weft_status weft_reduce_scatter_allgather(weft_rounds *rounds, const weft_pipeline *pipeline);

#endif

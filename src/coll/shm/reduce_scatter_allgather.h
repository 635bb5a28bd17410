/* An all-reduce or a reduce in which the ranks share the arithmetic. */
#ifndef WEFT_COLL_SHM_REDUCE_SCATTER_ALLGATHER_H
#define WEFT_COLL_SHM_REDUCE_SCATTER_ALLGATHER_H

#include "coll/shm/pipeline.h"

/* Each rank reduces one part of the buffer and passes it on. The others only copy that, so rounding
 * cannot differ between ranks. It overwrites `board->sent`. */
weft_status weft_reduce_scatter_allgather(weft_rounds *rounds, const weft_pipeline *pipeline);

#endif

/* Collectives so small that their time goes on instructions and not on bytes. */
#ifndef WEFT_COLL_SHM_SMALL_H
#define WEFT_COLL_SHM_SMALL_H

#include "coll/shm/rounds.h"

/* Of a block. It fits any lane. */
enum { WEFT_MOST_BRIEF_BYTES = WEFT_LEAST_LANE_BYTES };

/* One round, for a call whose blocks all have `bytes`. */
weft_status weft_brief_run(weft_board *board, const weft_call *call, size_t bytes);

#endif

/* The collectives, for a call that the board has begun. */
#ifndef WEFT_COLL_SHM_COLLECTIVES_H
#define WEFT_COLL_SHM_COLLECTIVES_H

#include "coll/shm/rounds.h"

weft_status weft_shm_collective(weft_rounds *rounds, const weft_call *call);

#endif

/* The one-round path, for collectives whose time goes on instructions and not on bytes. */
#ifndef WEFT_COLL_SHM_SMALL_H
#define WEFT_COLL_SHM_SMALL_H

#include "coll/shm/rounds.h"

/* The largest block. It fits any pair buffer. */
enum { WEFT_MAX_SMALL_BYTES = WEFT_MIN_PAIR_BUFFER_BYTES };

/* One round, for a call whose blocks all have `bytes`. */
weft_status weft_small_run(weft_rounds *rounds, const weft_call *call, size_t bytes);

#endif

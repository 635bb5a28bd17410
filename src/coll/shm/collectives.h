/* The collectives on one host: choosing the algorithm for a call. */
#ifndef WEFT_COLL_SHM_COLLECTIVES_H
#define WEFT_COLL_SHM_COLLECTIVES_H

#include "call/producer.h"
#include "coll/shm/rounds.h"

/* As in weft_backend. */
weft_status weft_shm_run(weft_rounds *rounds, const weft_call *call);
bool weft_shm_try_refuse(weft_rounds *rounds, const weft_call *call);
weft_status weft_shm_run_producer(weft_rounds *rounds, const weft_call *call,
                                  const weft_producer *producer);

#endif

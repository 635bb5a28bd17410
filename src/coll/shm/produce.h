/* Sums whose inputs a producer computes directly into the slots. */
#ifndef WEFT_COLL_SHM_PRODUCE_H
#define WEFT_COLL_SHM_PRODUCE_H

#include "call/producer.h"
#include "coll/shm/rounds.h"

/* The first round compares the headers of `call`, before anything is consumed. */
weft_status weft_shm_produce(weft_rounds *rounds, const weft_call *call,
                             const weft_producer *producer);

#endif

/* weft_alloc's memory. An allocation extends the group's file by a part for each rank, and every
 * rank maps all of it. */
#ifndef WEFT_COLL_SHM_ALLOC_H
#define WEFT_COLL_SHM_ALLOC_H

#include "coll/shm/rounds.h"

typedef struct weft_alloc_location {
    uint64_t allocation; /* its number in the group, from 1; 0: none */
    const char *base;    /* of this rank's mapping of it */
    size_t offset;
} weft_alloc_location;

/* The collective, for a call that the board has begun. */
weft_status weft_shm_alloc(weft_rounds *rounds, const weft_call *call);

/* The allocation of this group in whose part for this rank the bytes lie. */
weft_alloc_location weft_alloc_find(const weft_rounds *rounds, const char *data, size_t bytes);

/* Cuts the ties of the group's allocations, which stay valid until freed. */
void weft_alloc_detach(const weft_rounds *rounds);

#endif

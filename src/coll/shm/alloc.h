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

/* Runs the collective, after weft_rounds_begin. */
weft_status weft_shm_alloc(weft_rounds *rounds, const weft_call *call);

/* Finds the allocation of this group whose part for this rank contains the bytes. */
weft_alloc_location weft_alloc_find(const weft_rounds *rounds, const char *data, size_t bytes);

/* Detaches the allocations from a closing group. They stay valid until weft_free. */
void weft_alloc_detach(const weft_rounds *rounds);

#endif

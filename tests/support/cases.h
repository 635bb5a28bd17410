/* One collective on made-up data, checked against the reference. */
#ifndef WEFT_SUPPORT_CASES_H
#define WEFT_SUPPORT_CASES_H

#include "support/harness.h"

typedef enum trial_kind {
    TRIAL_BROADCAST,
    TRIAL_ALL_REDUCE,
    TRIAL_REDUCE,
    TRIAL_ALL_GATHER,
    TRIAL_GATHER,
    TRIAL_SCATTER,
    TRIAL_REDUCE_SCATTER,
    TRIAL_ALL_TO_ALL,
    TRIAL_ALL_GATHER_V,
    TRIAL_REDUCE_SCATTER_V,
    TRIAL_ALL_TO_ALL_V,
    TRIAL_ALL_TO_ALL_VC,
    TRIAL_KINDS
} trial_kind;

typedef struct trial {
    weft_group *group;
    trial_kind kind;
    weft_dtype dtype;
    weft_op op;
    size_t count;  /* of a block; for the uneven kinds, of the longest */
    uint64_t seed; /* of the data, the root and the uneven counts */
    bool in_place; /* if the kind allows it */
    char *arena;   /* optional: trial_bytes() of memory for the buffers */
    weft_stream *stream;
    bool any_order; /* the data gives the same bits however a reduction adds and rounds */

    /* Set by trial_prepare. */
    int rank, size, root;
    int hosts[TEST_MAX_RANKS];
    int64_t matrix[TEST_MAX_RANKS][TEST_MAX_RANKS]; /* elements from each rank to each */
    weft_buffer src, dst;
    char *memory, *before;
    size_t bytes;
} trial;

/* Picks the kind, the type, the reduction and the rest at random. */
trial trial_random(weft_group *group, uint64_t *state, size_t most_count);

size_t trial_bytes(size_t count, weft_dtype dtype, int ranks);

void trial_prepare(trial *self);
weft_status trial_start(trial *self, weft_work **work);

/* Checks dst, and that no other byte in or around the buffers has changed. Frees the trial. */
void trial_verify(trial *self);
void trial_free(trial *self);

/* All of it, blocking or through a handle. */
void trial_run(trial self, bool asynchronous);

#endif

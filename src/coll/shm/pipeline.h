/* The chunked copy loop, which moves blocks through shared memory, or reads them directly from
 * weft_alloc's buffers. */
#ifndef WEFT_COLL_SHM_PIPELINE_H
#define WEFT_COLL_SHM_PIPELINE_H

#include "coll/shm/rounds.h"

/* This rank sends `rounds->sent[peer]` of `src` and receives `rounds->received[peer]` of `dst`. */
typedef struct weft_pipeline {
    const char *src;
    char *dst;
    bool scatters;     /* each peer gets a block of its own */
    bool reduces;      /* the blocks are reduced, instead of concatenated */
    bool mutual;       /* every rank both sends and receives */
    bool non_temporal; /* the buffers are too large to stay in the caches */
    bool direct;       /* `rounds->sources` points into the peers' src */
    size_t longest;    /* bytes of the longest block that any rank sends */
} weft_pipeline;

/* Whether a rank's own sums take non-temporal stores. In place, their lines are already cached. */
static inline bool weft_pipeline_bypasses_cache(const weft_pipeline *pipeline)
{
    return pipeline->non_temporal && pipeline->src != pipeline->dst;
}

/* Takes a round for each chunk of the longest block, and at least one. A direct pipeline takes only
 * one round, at its end. */
weft_status weft_pipeline_run(weft_rounds *rounds, const weft_pipeline *pipeline);

#endif

/* Moving blocks between ranks, through shared memory or straight from shared buffers. */
#ifndef WEFT_COLL_SHM_PIPELINE_H
#define WEFT_COLL_SHM_PIPELINE_H

#include "coll/shm/rounds.h"

/* This rank sends `board->sent[peer]` of `src` and receives `board->received[peer]` of `dst`. */
typedef struct weft_pipeline {
    const char *src;
    char *dst;
    bool scatters;     /* each peer gets a block of its own */
    bool reduces;      /* the blocks are combined, instead of laid side by side */
    bool mutual;       /* every rank both sends and receives */
    bool non_temporal; /* the buffers are too large to stay in the caches */
    bool direct;       /* `board->sources` has each peer's block for this rank, ready to be read */
    size_t longest;    /* bytes of the longest block that any rank sends */
} weft_pipeline;

/* Whether to write a rank's own sums past the caches. In place their lines have just been read. */
static inline bool weft_pipeline_bypasses_cache(const weft_pipeline *pipeline)
{
    return pipeline->non_temporal && pipeline->src != pipeline->dst;
}

/* Takes a round for each piece of the longest block, and at least one. A direct route takes just
 * one, at its end. */
weft_status weft_pipeline_run(weft_rounds *rounds, const weft_pipeline *pipeline);

#endif

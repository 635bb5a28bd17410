/* The algorithms on one host, among which collectives.c chooses. */
#ifndef WEFT_COLL_SHM_ALGORITHMS_H
#define WEFT_COLL_SHM_ALGORITHMS_H

#include "call/producer.h"
#include "coll/shm/rounds.h"

/* The largest block. It fits any pair buffer. */
enum { WEFT_MAX_SMALL_BYTES = WEFT_MIN_PAIR_BUFFER_BYTES };

/* One round, for a call whose blocks all have `bytes`. */
weft_status weft_small_run(weft_rounds *rounds, const weft_call *call, size_t bytes);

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

/* Each rank reduces one part of the buffer, and the others only copy that part, so rounding cannot
 * differ between ranks. It overwrites `rounds->sent`. */
weft_status weft_reduce_scatter_allgather(weft_rounds *rounds, const weft_pipeline *pipeline);

/* Sums what `producer` computes into the slots. The first round compares the headers of `call`,
 * before anything is consumed. */
weft_status weft_shm_produce(weft_rounds *rounds, const weft_call *call,
                             const weft_producer *producer);

#endif

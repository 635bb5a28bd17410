/* The algorithms on one host, among which collectives.c chooses. */
#ifndef WEFT_COLL_SHM_ALGORITHMS_H
#define WEFT_COLL_SHM_ALGORITHMS_H

#include "base/team.h"
#include "call/producer.h"
#include "coll/shm/rounds.h"

/* The largest block of a small call. The first fits any pair buffer. */
enum { WEFT_MAX_SMALL_BYTES = WEFT_MIN_PAIR_BUFFER_BYTES, WEFT_MAX_SMALL_BYTES_OF_PAIR = 8 << 10 };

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
    size_t longest;    /* bytes of the longest block that any rank sends */
    /* If the peers' src is read directly: the allocation in which `rounds->sources` lie. */
    const char *allocation;
    weft_team *team; /* NULL: this thread alone copies */
    size_t threads;  /* that each rank has, for choosing the chunk; at least 1 */
} weft_pipeline;

/* Whether a rank's own sums take non-temporal stores. In place, their lines are already cached. */
static inline bool weft_pipeline_bypasses_cache(const weft_pipeline *pipeline)
{
    return pipeline->non_temporal && pipeline->src != pipeline->dst;
}

/* The chunk that divides `bytes` evenly, for a slot or for each of `buffers` pair buffers. */
size_t weft_pipeline_chunk(const weft_rounds *rounds, const weft_pipeline *pipeline, size_t bytes,
                           size_t buffers);

/* Runs `function` on the first `bytes` of a chunk, in slices if the pipeline has a team. */
static inline void weft_pipeline_share(const weft_pipeline *pipeline, weft_slice_function *function,
                                       void *context, size_t bytes)
{
    if (pipeline->team)
        weft_team_run(pipeline->team, function, context, bytes);
    else
        function(context, 0, (weft_span){0, bytes});
}

/* Takes a round for each chunk of the longest block, and at least one. A direct pipeline takes only
 * one round, at its end. */
weft_status weft_pipeline_run(weft_rounds *rounds, const weft_pipeline *pipeline);

/* Each rank reads its blocks from the addresses in `rounds->sources`, and a round releases them.
 * If any read fails, all ranks run the pipeline instead, and stop trying. */
weft_status weft_one_copy_run(weft_rounds *rounds, const weft_pipeline *pipeline);

/* Each rank reduces one part of the buffer, and the others only copy that part, so rounding cannot
 * differ between ranks. It overwrites `rounds->sent`. */
weft_status weft_reduce_scatter_allgather(weft_rounds *rounds, const weft_pipeline *pipeline);

/* Sums what `producer` computes into the slots. The first round compares the headers of `call`,
 * before anything is consumed. */
weft_status weft_shm_produce(weft_rounds *rounds, const weft_call *call,
                             const weft_producer *producer);

#endif

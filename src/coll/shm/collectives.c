#include "coll/shm/collectives.h"

#include "base/inlining.h"
#include "coll/shm/algorithms.h"
#include "coll/shm/alloc.h"

enum {
    /* Below this, staging a block costs less than the round that reading it directly adds. */
    MIN_DIRECT_BYTES = 4 << 10,
    /* Up to these sizes, one round in which every rank reduces everything beats two rounds that
     * split the work. Two ranks move as many bytes either way, so only the arithmetic counts. */
    MAX_UNSPLIT_BYTES = 2 << 10,
    MAX_UNSPLIT_BYTES_OF_PAIR = 256 << 10,
    MAX_UNSPLIT_HALF_BYTES_OF_PAIR = 8 << 10,
};

_Static_assert(MAX_UNSPLIT_BYTES < MIN_DIRECT_BYTES,
               "more than two ranks must not add everything directly");

/* The data of an opening round. For two ranks it is inline. */
typedef struct preamble {
    uint64_t longest;
    uint32_t allocation;  /* of its src; 0: that is private */
    uint32_t wants_split; /* of the reduction, if the buffers are read directly */
    uint64_t blocks[];    /* for each peer, as offsets in the allocation */
} preamble;

static size_t preamble_bytes(const weft_rounds *rounds)
{
    return sizeof(preamble) + (size_t)rounds->size * sizeof(uint64_t);
}

static size_t extent(const weft_span *spans, int count)
{
    size_t end = 0;
    for (int i = 0; i < count; i++)
        end = weft_max(end, spans[i].start + spans[i].count);
    return end;
}

static size_t total(const weft_span *spans, int count)
{
    size_t sum = 0;
    for (int i = 0; i < count; i++)
        sum += spans[i].count;
    return sum;
}

/* A round without data, in which the ranks learn the longest block and whose buffers are shared. */
static weft_status exchange_preamble(weft_rounds *rounds, weft_pipeline *pipeline,
                                     bool *split_wanted)
{
    const size_t src_bytes = extent(rounds->sent, rounds->size);
    /* To read the others' blocks a rank must have the allocation mapped, which using it proves. */
    const weft_alloc_location used =
        src_bytes > 0
            ? weft_alloc_find(rounds, pipeline->src, src_bytes)
            : weft_alloc_find(rounds, pipeline->dst, extent(rounds->received, rounds->size));
    const uint32_t allocation = used.allocation <= UINT32_MAX ? (uint32_t)used.allocation : 0;
    preamble *mine = weft_rounds_outgoing(rounds, preamble_bytes(rounds));

    /* A rank that added everything in place would overwrite what its peers are reading. */
    *mine = (preamble){0, allocation,
                       .wants_split = pipeline->src == pipeline->dst || pipeline->non_temporal};
    for (int peer = 0; peer < rounds->size; peer++) {
        mine->longest = weft_max(mine->longest, rounds->sent[peer].count);
        mine->blocks[peer] = used.offset + rounds->sent[peer].start;
    }
    WEFT_TRY(weft_rounds_exchange(rounds));

    pipeline->direct = allocation != 0;
    for (int peer = 0; peer < rounds->size; peer++) {
        const preamble *theirs = weft_rounds_incoming(rounds, peer, preamble_bytes(rounds));
        pipeline->longest = weft_max(pipeline->longest, theirs->longest);
        pipeline->direct &= theirs->allocation == allocation;
        *split_wanted |= theirs->wants_split != 0;
        if (pipeline->direct)
            rounds->sources[peer] = used.base + theirs->blocks[rounds->rank];
    }
    return WEFT_OK;
}

static bool splits_reduction(const weft_rounds *rounds, const weft_pipeline *pipeline,
                             bool split_wanted)
{
    const weft_dtype dtype = rounds->call->dtype;

    if (!pipeline->reduces || pipeline->scatters)
        return false;
    if (rounds->size > 2)
        return pipeline->longest > MAX_UNSPLIT_BYTES;
    /* Splitting a reduce between two ranks would move half as many bytes again. */
    if (rounds->size == 1 || !pipeline->mutual)
        return false;
    if ((dtype == WEFT_BFLOAT16 || dtype == WEFT_FLOAT16) &&
        pipeline->longest > MAX_UNSPLIT_HALF_BYTES_OF_PAIR)
        return true;
    return pipeline->direct ? split_wanted : pipeline->longest > MAX_UNSPLIT_BYTES_OF_PAIR;
}

WEFT_SLOW_PATH static weft_status run_pipelined(weft_rounds *rounds, const weft_call *call,
                                                size_t bytes)
{
    const weft_call_shape *shape = weft_shape_of(call);
    weft_pipeline pipeline = {call->src,
                              call->dst,
                              shape->scatters,
                              shape->reduces,
                              .mutual = shape->senders == shape->receivers,
                              .longest = bytes};
    bool split_wanted = false;

    weft_call_spans(call, rounds->rank, rounds->size, rounds->sent, rounds->received);
    pipeline.non_temporal = weft_copier_is_large(
        &rounds->copier, total(rounds->received, shape->reduces ? 1 : rounds->size));
    if (shape->uneven || (rounds->allocations > 0 && bytes >= MIN_DIRECT_BYTES))
        WEFT_TRY(exchange_preamble(rounds, &pipeline, &split_wanted));

    const weft_status status = splits_reduction(rounds, &pipeline, split_wanted)
                                   ? weft_reduce_scatter_allgather(rounds, &pipeline)
                                   : weft_pipeline_run(rounds, &pipeline);
    if (pipeline.non_temporal)
        weft_streaming_fence();
    /* A peer that timed out has returned to its caller, which may have changed the source since. */
    return status == WEFT_OK && pipeline.direct ? weft_local_monitor_check(&rounds->monitor->local)
                                                : status;
}

/* Ranks that choose different algorithms have different headers, and stop after one round. */
static weft_status move_data(weft_rounds *rounds, const weft_call *call)
{
    const size_t bytes = call->count * weft_dtype_size(call->dtype);

    if (weft_shape_of(call)->senders == WEFT_NOBODY)
        return weft_rounds_exchange(rounds);
    if (bytes <= WEFT_MAX_SMALL_BYTES && !weft_shape_of(call)->uneven)
        return weft_small_run(rounds, call, bytes);
    return run_pipelined(rounds, call, bytes);
}

/* A step of the mismatch search. The rank's last call stays the failed one. */
static weft_status run_search_step(void *context, const weft_call *step)
{
    weft_rounds *rounds = context;

    rounds->call = step;
    weft_rounds_reopen(rounds);
    return move_data(rounds, step);
}

/* Only a group on one host gets here: across hosts, the ranks agree on every local step. */
WEFT_SLOW_PATH static weft_status explain_mismatch(weft_rounds *rounds, const weft_call *call)
{
    rounds->monitor->call = call;
    const weft_status status = weft_mismatch_explain(
        &(weft_mismatch_search){rounds->monitor, run_search_step, rounds}, call);
    rounds->monitor->call = NULL;
    return status;
}

WEFT_FAST_PATH weft_status weft_shm_run(weft_rounds *rounds, const weft_call *call)
{
    WEFT_TRY(weft_rounds_begin(rounds, call));
    if (call->kind == WEFT_CALL_REFUSED) {
        weft_rounds_refuse(rounds, call->refusal);
        return WEFT_OK;
    }
    const weft_status status = call->on_gpu                    ? weft_rounds_exchange(rounds)
                               : call->kind == WEFT_CALL_ALLOC ? weft_shm_alloc(rounds, call)
                                                               : move_data(rounds, call);
    return status == WEFT_DISAGREED ? explain_mismatch(rounds, call) : status;
}

bool weft_shm_try_refuse(weft_rounds *rounds, const weft_call *call)
{
    return weft_rounds_all_arrived(rounds) && weft_shm_run(rounds, call) == WEFT_OK;
}

weft_status weft_shm_run_producer(weft_rounds *rounds, const weft_call *call,
                                  const weft_producer *producer)
{
    const weft_status status = weft_shm_produce(rounds, call, producer);
    return status == WEFT_DISAGREED ? explain_mismatch(rounds, call) : status;
}

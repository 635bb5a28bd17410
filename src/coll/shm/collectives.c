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
    /* A thread's share of a call. Copying it takes ten times as long as starting the thread. */
    THREAD_BYTES = 4 << 20,
};

_Static_assert(MAX_UNSPLIT_BYTES < MIN_DIRECT_BYTES,
               "more than two ranks must not add everything directly");

/* The data of an opening round. For two ranks, or without a block for each peer, it is inline. */
typedef struct preamble {
    uint64_t longest;
    uint32_t allocation; /* of its src; 0: that is private */
    bool wants_split;    /* of the reduction, if the buffers are read directly */
    uint8_t cores;
    uint64_t blocks[]; /* one, or one for each peer: offsets in the allocation, or else addresses */
} preamble;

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

/* What the ranks' preambles say together. */
typedef struct agreement {
    bool wants_split;
    bool is_private; /* every rank's src, so `rounds->sources` holds addresses */
    size_t cores;    /* the fewest */
} agreement;

/* A round without data, in which the ranks learn the longest block and where their blocks lie. */
static weft_status exchange_preamble(weft_rounds *rounds, weft_pipeline *pipeline,
                                     agreement *agreed)
{
    const size_t src_bytes = extent(rounds->sent, rounds->size);
    /* To read the others' blocks a rank must have the allocation mapped, which using it proves. */
    const weft_alloc_location used =
        src_bytes > 0
            ? weft_alloc_find(rounds, pipeline->src, src_bytes)
            : weft_alloc_find(rounds, pipeline->dst, extent(rounds->received, rounds->size));
    const uint32_t allocation = used.allocation <= UINT32_MAX ? (uint32_t)used.allocation : 0;
    const int blocks = pipeline->scatters ? rounds->size : 1;
    const size_t bytes = sizeof(preamble) + (size_t)blocks * sizeof(uint64_t);
    preamble *mine = weft_rounds_outgoing(rounds, bytes);
    const uint64_t start = allocation != 0 ? used.offset : (uintptr_t)pipeline->src;

    /* A rank that added everything in place would overwrite what its peers are reading. A queued
     * call overlaps with the caller's computing, which needs the rank's other cores. */
    *mine = (preamble){0, allocation,
                       .wants_split = pipeline->src == pipeline->dst || pipeline->non_temporal,
                       .cores = weft_wait_is_background() ? 1 : (uint8_t)rounds->cores};
    for (int peer = 0; peer < rounds->size; peer++)
        mine->longest = weft_max(mine->longest, rounds->sent[peer].count);
    for (int peer = 0; peer < blocks; peer++)
        mine->blocks[peer] = start + rounds->sent[peer].start;
    WEFT_TRY(weft_rounds_exchange(rounds));

    *agreed = (agreement){.is_private = true, .cores = WEFT_MAX_TEAM};
    pipeline->allocation = allocation != 0 ? used.base : NULL;
    for (int peer = 0; peer < rounds->size; peer++) {
        const preamble *theirs = weft_rounds_incoming(rounds, peer, bytes);
        pipeline->longest = weft_max(pipeline->longest, theirs->longest);
        if (theirs->allocation != allocation)
            pipeline->allocation = NULL;
        agreed->wants_split |= theirs->wants_split;
        agreed->is_private &= theirs->allocation == 0;
        agreed->cores = weft_min(agreed->cores, theirs->cores);
        rounds->sources[peer] = theirs->blocks[pipeline->scatters ? rounds->rank : 0];
    }
    return WEFT_OK;
}

static bool may_read_directly(const weft_rounds *rounds, size_t bytes)
{
    return rounds->allocations > 0 && bytes >= MIN_DIRECT_BYTES;
}

/* A block that several ranks read is staged only once anyway, and they would contend to pin it. */
static bool prefers_one_copy(const weft_rounds *rounds, const weft_pipeline *pipeline)
{
    const bool has_one_reader = rounds->size == 2 || pipeline->scatters ||
                                weft_shape_of(rounds->call)->receivers == WEFT_THE_ROOT;

    return !pipeline->reduces && has_one_reader &&
           weft_tuning_prefers_one_copy(
               &rounds->tuning, pipeline->mutual ? WEFT_TWO_WAY : WEFT_ONE_WAY, pipeline->longest);
}

/* The threads for which the call has work. */
static size_t count_shares(const weft_rounds *rounds, const weft_pipeline *pipeline)
{
    const bool has_blocks = pipeline->scatters || weft_shape_of(rounds->call)->gathers;
    return pipeline->longest * (has_blocks ? (size_t)rounds->size : 1) / THREAD_BYTES;
}

/* For more than two ranks. A large group shares the work on all that is not inline. */
static size_t most_unsplit_bytes(const weft_rounds *rounds)
{
    return rounds->size > WEFT_FEW_RANKS ? WEFT_INLINE_BYTES : MAX_UNSPLIT_BYTES;
}

static bool splits_reduction(const weft_rounds *rounds, const weft_pipeline *pipeline,
                             bool split_wanted)
{
    const weft_dtype dtype = rounds->call->dtype;

    if (!pipeline->reduces || pipeline->scatters)
        return false;
    if (rounds->size > 2)
        return pipeline->longest > most_unsplit_bytes(rounds);
    /* Splitting a reduce between two ranks would move half as many bytes again. */
    if (rounds->size == 1 || !pipeline->mutual)
        return false;
    if ((dtype == WEFT_BFLOAT16 || dtype == WEFT_FLOAT16) &&
        pipeline->longest > MAX_UNSPLIT_HALF_BYTES_OF_PAIR)
        return true;
    return pipeline->allocation ? split_wanted : pipeline->longest > MAX_UNSPLIT_BYTES_OF_PAIR;
}

static weft_status run_algorithm(weft_rounds *rounds, const weft_pipeline *pipeline,
                                 agreement agreed)
{
    if (agreed.is_private && prefers_one_copy(rounds, pipeline))
        return weft_one_copy_run(rounds, pipeline);
    WEFT_TRY(splits_reduction(rounds, pipeline, agreed.wants_split)
                 ? weft_reduce_scatter_allgather(rounds, pipeline)
                 : weft_pipeline_run(rounds, pipeline));
    /* A peer that timed out has returned to its caller, which may have changed the source since. */
    return pipeline->allocation ? weft_local_monitor_check(&rounds->monitor->local) : WEFT_OK;
}

WEFT_SLOW_PATH static weft_status run_with_team(weft_rounds *rounds, weft_pipeline pipeline,
                                                agreement agreed)
{
    weft_team team;

    weft_team_start(&team, pipeline.threads);
    pipeline.team = &team;
    const weft_status status = run_algorithm(rounds, &pipeline, agreed);
    weft_team_stop(&team);
    return status;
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
    agreement agreed = {.cores = 1};

    weft_call_spans(call, rounds->rank, rounds->size, rounds->sent, rounds->received);
    pipeline.non_temporal = weft_copier_bypasses_cache(
        &rounds->copier, total(rounds->received, shape->reduces ? 1 : rounds->size));
    if (shape->uneven || may_read_directly(rounds, bytes) || prefers_one_copy(rounds, &pipeline) ||
        count_shares(rounds, &pipeline) > 1)
        WEFT_TRY(exchange_preamble(rounds, &pipeline, &agreed));

    pipeline.threads = weft_max(weft_min(agreed.cores, count_shares(rounds, &pipeline)), 1);
    const weft_status status = pipeline.threads > 1 ? run_with_team(rounds, pipeline, agreed)
                                                    : run_algorithm(rounds, &pipeline, agreed);
    if (pipeline.non_temporal)
        weft_streaming_fence();
    return status;
}

static bool is_small(const weft_rounds *rounds, const weft_call_shape *shape, size_t bytes)
{
    if (rounds->size > 2 && shape->reduces && !shape->scatters &&
        bytes > most_unsplit_bytes(rounds))
        return false;
    return bytes <= WEFT_MAX_SMALL_BYTES ||
           (bytes <= WEFT_MAX_SMALL_BYTES_OF_PAIR && rounds->size == 2 &&
            !may_read_directly(rounds, bytes));
}

/* Ranks that choose different algorithms have different headers, and stop after one round. */
static weft_status move_data(weft_rounds *rounds, const weft_call *call)
{
    const size_t bytes = call->count * weft_dtype_size(call->dtype);

    if (weft_shape_of(call)->senders == WEFT_NOBODY)
        return weft_rounds_exchange(rounds);
    if (is_small(rounds, weft_shape_of(call), bytes) && !weft_shape_of(call)->uneven)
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

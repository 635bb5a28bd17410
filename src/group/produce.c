/* If the back end takes no producer, each chunk is an ordinary float32 reduction. A second thread
 * runs the reductions, so that one chunk travels while the next chunks are computed. */
#include "group/group.h"

#include "group/execute.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* Large chunks expose the last chunk's transfer, and small chunks add network latency. */
    MIN_CHUNK_FLOATS = 1 << 15,
    MAX_CHUNK_FLOATS = 1 << 18,
    WANTED_CHUNKS = 16,
    /* A producer may make a few chunks in a burst, and then none for a long time. */
    MAX_PENDING = 4,
};

typedef struct pending_chunk {
    weft_group *group;
    weft_call call;
    weft_span chunk;
    float *floats;
    int64_t *counts; /* with owners: how many of the floats go to each rank */
    weft_work *work; /* set while the second thread reduces the chunk */
} pending_chunk;

typedef struct pipeline {
    weft_group *group;
    const weft_call *call;
    const weft_producer *producer;
    size_t chunk_floats, chunks;
    weft_stream *comm_stream; /* NULL if there is only one chunk */
    float *unsorted;          /* with owners: a chunk before it is sorted */
    size_t *offsets;          /* with owners: where each rank's next run goes */
    pending_chunk pending[MAX_PENDING];
} pipeline;

weft_status weft_group_refuse_compound(weft_group *group, const weft_call *call, weft_status status)
{
    weft_error error = weft_error_capture(weft_in(weft_shape_of(call)->name, status));
    const weft_call refusal = weft_refusal_of(call, &error);
    group->backend->run(group->state, &refusal);
    return weft_error_raise(&error);
}

static weft_status reduce_chunk(void *context)
{
    const pending_chunk *self = context;
    return self->group->backend->run(self->group->state, &self->call);
}

/* A reduce-scatter needs each rank's floats to be contiguous. */
static void sort_by_owner(const pipeline *pipe, pending_chunk *self)
{
    const size_t ranks = (size_t)pipe->group->size;
    int owner;

    memset(self->counts, 0, ranks * sizeof *self->counts);
    for (weft_span rest = self->chunk; rest.count > 0;) {
        const weft_span run = weft_producer_take_run(pipe->producer, &rest, &owner);
        self->counts[owner] += (int64_t)run.count;
    }
    for (size_t rank = 0, offset = 0; rank < ranks; offset += (size_t)self->counts[rank++])
        pipe->offsets[rank] = offset;
    for (weft_span rest = self->chunk; rest.count > 0;) {
        const weft_span run = weft_producer_take_run(pipe->producer, &rest, &owner);
        memcpy(self->floats + pipe->offsets[owner],
               pipe->unsorted + (run.start - self->chunk.start), run.count * sizeof(float));
        pipe->offsets[owner] += run.count;
    }
}

static weft_status start_chunk(pipeline *pipe, pending_chunk *self, size_t index)
{
    const weft_producer *producer = pipe->producer;

    self->chunk = weft_span_window((weft_span){0, producer->count}, index * pipe->chunk_floats,
                                   pipe->chunk_floats);
    self->call = (weft_call){.kind = WEFT_CALL_ALL_REDUCE,
                             .dtype = WEFT_FLOAT32,
                             .src = (char *)self->floats,
                             .dst = (char *)self->floats,
                             .count = self->chunk.count,
                             .sequence = pipe->call->sequence,
                             .timeout_ms = pipe->call->timeout_ms};
    producer->produce(producer->context, self->chunk,
                      producer->find_owner ? pipe->unsorted : self->floats);
    if (producer->find_owner) {
        sort_by_owner(pipe, self);
        self->call.kind = WEFT_CALL_REDUCE_SCATTER_V;
        self->call.dst = (char *)(self->floats + pipe->chunk_floats);
        self->call.count = 0;
        self->call.table = self->counts;
        self->call.table_count = (size_t)pipe->group->size;
    }
    if (!pipe->comm_stream)
        return reduce_chunk(self);
    const weft_status status = weft_stream_run(pipe->comm_stream, reduce_chunk, self, &self->work);
    return status == WEFT_OK
               ? WEFT_OK
               : weft_group_break(pipe->group, weft_shape_of(pipe->call)->name, status);
}

static weft_status finish_chunk(const pipeline *pipe, pending_chunk *self)
{
    const weft_producer *producer = pipe->producer;
    const void *sums = self->call.dst;
    weft_work *work = self->work;

    self->work = NULL;
    if (work)
        WEFT_TRY(weft_group_await(pipe->group, weft_shape_of(pipe->call)->name, work));
    for (weft_span rest = self->chunk; rest.count > 0;) {
        int owner = pipe->group->rank;
        const weft_span run = weft_producer_take_run(producer, &rest, &owner);
        if (owner == pipe->group->rank) {
            producer->consume(producer->context, run, &sums, 1);
            sums = (const float *)sums + run.count;
        }
    }
    producer->finish(producer->context);
    return WEFT_OK;
}

static weft_status run_pipeline(pipeline *pipe)
{
    size_t finished = 0;

    WEFT_TRY(pipe->group->backend->run(pipe->group->state, pipe->call));
    for (size_t index = 0; index < pipe->chunks; index++) {
        if (index - finished == MAX_PENDING)
            WEFT_TRY(finish_chunk(pipe, &pipe->pending[finished++ % MAX_PENDING]));
        WEFT_TRY(start_chunk(pipe, &pipe->pending[index % MAX_PENDING], index));
    }
    while (finished < pipe->chunks)
        WEFT_TRY(finish_chunk(pipe, &pipe->pending[finished++ % MAX_PENDING]));
    return WEFT_OK;
}

/* One block holds the counts, the offsets and the floats. With owners, a pending chunk has separate
 * room for its src and its dst. */
static void *allocate(pipeline *pipe)
{
    const bool owned = pipe->producer->find_owner;
    const size_t pending = weft_min(pipe->chunks, MAX_PENDING);
    const size_t ranks = (size_t)pipe->group->size, each = (1 + owned) * pipe->chunk_floats;
    const size_t tables = weft_round_up((pending + 1) * ranks * sizeof(int64_t), WEFT_CACHE_LINE);
    const size_t bytes = tables + (pending * each + owned * pipe->chunk_floats) * sizeof(float);
    char *memory = aligned_alloc(WEFT_CACHE_LINE, bytes);

    if (!memory) {
        weft_describe("cannot allocate %zu bytes for the pieces in flight", bytes);
        return NULL;
    }
    float *floats = (float *)(memory + tables);
    for (size_t i = 0; i < pending; i++)
        pipe->pending[i] = (pending_chunk){pipe->group, .floats = floats + i * each,
                                           .counts = (int64_t *)memory + i * ranks};
    pipe->offsets = (size_t *)((int64_t *)memory + pending * ranks);
    pipe->unsorted = floats + pending * each;
    return memory;
}

static weft_status produce_in_pipeline(weft_group *group, const weft_call *call,
                                       const weft_producer *producer)
{
    const size_t wanted =
        weft_min(weft_max(producer->count / WANTED_CHUNKS, MIN_CHUNK_FLOATS), MAX_CHUNK_FLOATS);
    pipeline pipe = {group, call, producer, weft_round_up(wanted, WEFT_CHUNK_GRAIN)};

    pipe.chunks = weft_divide_up(producer->count, pipe.chunk_floats);
    void *memory = allocate(&pipe);
    weft_status status = memory ? WEFT_OK : WEFT_ERR_RESOURCE;
    if (status == WEFT_OK && pipe.chunks > 1)
        status = weft_stream_acquire_on(NULL, WEFT_HOST, WEFT_PRIORITY_HIGH, &pipe.comm_stream);
    status =
        status == WEFT_OK ? run_pipeline(&pipe) : weft_group_refuse_compound(group, call, status);

    /* Chunks are still pending only if the group has broken, so they end at once. */
    for (pending_chunk *each = pipe.pending; each < pipe.pending + MAX_PENDING; each++) {
        if (each->work) {
            weft_work_join(each->work);
            weft_work_release(each->work);
        }
    }
    weft_stream_release(pipe.comm_stream);
    free(memory);
    return status;
}

/* Counts the bytes of an all-reduce, or a reduce-scatter, of the whole sequence. */
static void count_bytes(weft_group *group, const weft_producer *producer)
{
    const size_t peers = (size_t)group->size - 1;
    size_t own = 0;

    for (weft_span rest = {0, producer->count}; rest.count > 0;) {
        int owner = group->rank;
        const weft_span run = weft_producer_take_run(producer, &rest, &owner);
        own += owner == group->rank ? run.count : 0;
    }
    const size_t sent = producer->find_owner ? producer->count - own : peers * own;
    weft_tally *tally = &group->tallies[WEFT_ANY_THREAD];
    atomic_fetch_add_explicit(&tally->bytes_sent, sent * sizeof(float), memory_order_relaxed);
    atomic_fetch_add_explicit(&tally->bytes_received, peers * own * sizeof(float),
                              memory_order_relaxed);
}

weft_status weft_group_produce(weft_group *group, const weft_call *call,
                               const weft_producer *producer)
{
    const weft_status status = group->backend->produce
                                   ? group->backend->produce(group->state, call, producer)
                                   : produce_in_pipeline(group, call, producer);

    if (status != WEFT_UNPAIRED) /* an unpaired call runs again */
        count_bytes(group, producer);
    return status;
}

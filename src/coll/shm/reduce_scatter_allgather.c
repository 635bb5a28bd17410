/* A pipelined all-reduce or reduce. Between two rounds a rank stages chunk k of the others'
 * parts, reduces chunk k-1 of its own, and collects chunk k-2 of theirs. */
#include "coll/shm/algorithms.h"

/* Longer than a copy's stride, since each stride sets up three phases. */
enum { STRIDE_BYTES = 4 * WEFT_STRIDE_BYTES };

typedef struct schedule {
    weft_rounds *rounds;
    const weft_pipeline *pipeline;
    const weft_span *parts;
    size_t chunk; /* bytes */
    size_t step;
    bool receives;
} schedule;

/* Inputs travel in the pair buffers, and sums in the slots. Two ranks keep both in their pair
 * buffers, whose halves alternate: a sum overwrites its input, and the next input overwrites the
 * sum. */
static char *input_buffer(const schedule *self, int peer, size_t step)
{
    const bool is_pair = self->rounds->size == 2;
    return weft_rounds_pair_buffer(self->rounds, peer) + (is_pair ? step % 2 * self->chunk : 0);
}

static char *own_sum_buffer(const schedule *self)
{
    const weft_rounds *rounds = self->rounds;

    if (rounds->size > 2)
        return weft_rounds_outgoing(rounds, SIZE_MAX);
    return input_buffer(self, 1 - rounds->rank, self->pipeline->direct ? 0 : self->step - 1);
}

static const char *sum_buffer(const schedule *self, int peer)
{
    if (self->rounds->size > 2)
        return weft_rounds_incoming(self->rounds, peer, SIZE_MAX);
    return input_buffer(self, peer, self->pipeline->direct ? 0 : self->step);
}

/* The bytes of the buffer for `stride` of the chunk of `rank`'s part that is `age` steps old. */
static weft_span locate(const schedule *self, int rank, size_t age, weft_span stride)
{
    const size_t skip = (self->step - age) * self->chunk + stride.start;
    return weft_span_window(self->parts[rank], skip, stride.count);
}

static void stage(const schedule *self, weft_span stride)
{
    const weft_rounds *rounds = self->rounds;

    for (int peer = 0; peer < rounds->size; peer++) {
        const weft_span span = locate(self, peer, 0, stride);
        if (peer != rounds->rank)
            weft_copier_copy(&rounds->copier, false,
                             input_buffer(self, peer, self->step) + stride.start,
                             self->pipeline->src + span.start, span.count);
    }
}

static void reduce(const schedule *self, weft_span stride)
{
    weft_rounds *rounds = self->rounds;
    const weft_pipeline *pipeline = self->pipeline;
    const weft_span span = locate(self, rounds->rank, 1, stride);
    char *sum = own_sum_buffer(self) + stride.start;

    for (int peer = 0; peer < rounds->size; peer++) {
        if (peer == rounds->rank)
            rounds->inputs[peer] = pipeline->src + span.start;
        else if (pipeline->direct)
            rounds->inputs[peer] = rounds->sources[peer] + span.start;
        else
            rounds->inputs[peer] = input_buffer(self, peer, self->step - 1) + stride.start;
    }
    rounds->kernels->reduce(rounds->call->dtype, rounds->call->op, sum, rounds->inputs,
                            (size_t)rounds->size, weft_rounds_elements(rounds, span.count));
    if (self->receives)
        weft_copier_copy(&rounds->copier, weft_pipeline_bypasses_cache(pipeline),
                         pipeline->dst + span.start, sum, span.count);
}

static void collect(const schedule *self, weft_span stride)
{
    const weft_rounds *rounds = self->rounds;
    /* In a direct pipeline, a peer has just read these lines, so they are not in this rank's
     * cache. */
    const bool non_temporal = self->pipeline->direct ? self->pipeline->non_temporal
                                                     : weft_pipeline_bypasses_cache(self->pipeline);

    for (int peer = 0; peer < rounds->size; peer++) {
        const weft_span span = locate(self, peer, 2, stride);
        if (peer != rounds->rank)
            weft_copier_copy(&rounds->copier, non_temporal, self->pipeline->dst + span.start,
                             sum_buffer(self, peer) + stride.start, span.count);
    }
}

/* The order matters: each phase may overwrite what the previous one has read. */
static void take_step(const schedule *self, size_t chunks)
{
    const bool collects = self->step >= 2 && self->receives;
    const bool reduces = self->step >= 1 && self->step <= chunks;
    const bool stages = self->step < chunks && !self->pipeline->direct;
    const size_t most = reduces ? STRIDE_BYTES : self->chunk;

    for (size_t start = 0; start < self->chunk; start += most) {
        const weft_span stride = {start, weft_min(most, self->chunk - start)};
        if (collects)
            collect(self, stride);
        if (reduces)
            reduce(self, stride);
        if (stages)
            stage(self, stride);
    }
}

weft_status weft_reduce_scatter_allgather(weft_rounds *rounds, const weft_pipeline *pipeline)
{
    const size_t buffer_bytes = rounds->segment->pair_buffer_bytes;
    const size_t part =
        weft_round_up(weft_divide_up(pipeline->longest, (size_t)rounds->size), WEFT_CACHE_LINE);
    schedule self = {rounds,
                     pipeline,
                     .parts = rounds->sent,
                     .chunk = weft_min(part, rounds->size == 2 ? buffer_bytes / 2 : buffer_bytes),
                     .step = pipeline->direct ? 1 : 0,
                     .receives = rounds->received[rounds->rank].count > 0};
    const size_t chunks = weft_divide_up(part, self.chunk);

    for (int rank = 0; rank < rounds->size; rank++)
        rounds->sent[rank] =
            weft_span_window((weft_span){0, pipeline->longest}, (size_t)rank * part, part);
    for (; self.step <= chunks; self.step++) {
        take_step(&self, chunks);
        WEFT_TRY(weft_rounds_exchange(rounds));
    }
    take_step(&self, chunks);
    return WEFT_OK;
}

/* A pipelined all-reduce or reduce. Between two rounds a rank stages chunk k of the others'
 * parts, reduces chunk k-1 of its own, and collects chunk k-2 of theirs. */
#include "coll/shm/algorithms.h"

/* Longer than a copy's stride, since each stride sets up three phases. */
enum { MIN_STRIDE_BYTES = 4 * WEFT_STRIDE_BYTES };

typedef struct schedule {
    weft_rounds *rounds;
    const weft_pipeline *pipeline;
    const weft_span *parts;
    size_t chunk; /* bytes */
    size_t chunks, step;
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
    weft_rounds *rounds = self->rounds;

    if (rounds->size > 2)
        return weft_slots_slot(&rounds->slots, rounds->rank, rounds->round + 1, self->chunk);
    return input_buffer(self, 1 - rounds->rank, self->pipeline->allocation ? 0 : self->step - 1);
}

static const char *sum_buffer(const schedule *self, int peer)
{
    if (self->rounds->size > 2)
        return weft_slots_slot(&self->rounds->slots, peer, self->rounds->round, self->chunk);
    return input_buffer(self, peer, self->pipeline->allocation ? 0 : self->step);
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

static void reduce(const schedule *self, size_t member, weft_span stride)
{
    const weft_rounds *rounds = self->rounds;
    const weft_pipeline *pipeline = self->pipeline;
    const weft_span span = locate(self, rounds->rank, 1, stride);
    char *sum = own_sum_buffer(self) + stride.start;
    const void **inputs = weft_rounds_inputs(rounds, member);

    for (int peer = 0; peer < rounds->size; peer++) {
        if (peer == rounds->rank)
            inputs[peer] = pipeline->src + span.start;
        else if (pipeline->allocation)
            inputs[peer] = pipeline->allocation + rounds->sources[peer] + span.start;
        else
            inputs[peer] = input_buffer(self, peer, self->step - 1) + stride.start;
    }
    rounds->kernels->reduce(rounds->call->dtype, rounds->call->op, sum, inputs,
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
    const bool non_temporal = self->pipeline->allocation
                                  ? self->pipeline->non_temporal
                                  : weft_pipeline_bypasses_cache(self->pipeline);

    for (int peer = 0; peer < rounds->size; peer++) {
        const weft_span span = locate(self, peer, 2, stride);
        if (peer != rounds->rank)
            weft_copier_copy(&rounds->copier, non_temporal, self->pipeline->dst + span.start,
                             sum_buffer(self, peer) + stride.start, span.count);
    }
}

/* The order matters: each phase may overwrite what the previous one has read. */
static void take_step(void *context, size_t member, weft_span slice)
{
    const schedule *self = context;
    const weft_pipeline *pipeline = self->pipeline;
    const bool collects = self->step >= 2 && self->receives;
    const bool reduces = self->step >= 1 && self->step <= self->chunks;
    const bool stages = self->step < self->chunks && !pipeline->allocation;
    const size_t most = reduces ? weft_max(MIN_STRIDE_BYTES,
                                           weft_copier_stride(&self->rounds->copier,
                                                              pipeline->non_temporal, slice.count))
                                : slice.count;

    for (size_t done = 0; done < slice.count; done += most) {
        const weft_span stride = weft_span_window(slice, done, most);
        if (collects)
            collect(self, stride);
        if (reduces)
            reduce(self, member, stride);
        if (stages)
            stage(self, stride);
    }
    if (pipeline->non_temporal && pipeline->team)
        weft_streaming_fence();
}

weft_status weft_reduce_scatter_allgather(weft_rounds *rounds, const weft_pipeline *pipeline)
{
    const size_t ranks = (size_t)rounds->size;
    /* In a large group fewer ranks take longer parts, so that the pair buffers in use are full. */
    const size_t least = ranks > WEFT_FEW_RANKS ? WEFT_MIN_PAIR_BUFFER_BYTES : 0;
    const size_t part =
        weft_round_up(weft_max(weft_divide_up(pipeline->longest, ranks), least), WEFT_CACHE_LINE);
    schedule self = {rounds,
                     pipeline,
                     .parts = rounds->sent,
                     .chunk = weft_pipeline_chunk(rounds, pipeline, part, weft_max(ranks - 1, 2)),
                     .step = pipeline->allocation ? 1 : 0,
                     .receives = rounds->received[rounds->rank].count > 0};

    self.chunks = weft_divide_up(part, self.chunk);
    for (size_t rank = 0; rank < ranks; rank++)
        rounds->sent[rank] = weft_span_window((weft_span){0, pipeline->longest}, rank * part, part);
    for (; self.step <= self.chunks; self.step++) {
        weft_pipeline_share(pipeline, take_step, &self, self.chunk);
        WEFT_TRY(weft_rounds_exchange(rounds));
        weft_rounds_swap(rounds);
    }
    weft_pipeline_share(pipeline, take_step, &self, self.chunk);
    return WEFT_OK;
}

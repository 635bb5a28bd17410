/* The chunked copy loop, which moves blocks through shared memory, or reads them directly from
 * weft_alloc's buffers. */
#include "coll/shm/algorithms.h"

#include <math.h>

/* A round and the start of a copy from a distant core take about as long as copying this much. */
enum { ROUND_COST_BYTES = 48 << 10 };

typedef struct copy_loop {
    weft_rounds *rounds;
    const weft_pipeline *pipeline;
    bool in_pair_buffers; /* each chunk has one reader; otherwise it is in the slot */
    bool swaps;           /* a rank overwrites the pair buffer as it reads it */
    size_t chunk;         /* bytes */
    size_t skip;          /* the bytes of each block before the chunk that is being delivered */
    weft_copier *copiers; /* by member of the team, since sending changes a copier */
} copy_loop;

/* One-way chunks rotate through the whole slot. Lines that the reader's private cache has
 * evicted by then are twice as fast to overwrite. */
static char *chunk_in_slot(const copy_loop *self, int rank, uint64_t round)
{
    const weft_slots *slots = &self->rounds->slots;
    const size_t step = weft_round_up(self->chunk, WEFT_CACHE_LINE);

    if (self->pipeline->mutual || step == 0)
        return weft_slots_slot(slots, rank, round, step);
    return weft_slots_slot(slots, rank, round, WEFT_SLOT_BYTES) +
           round / 2 % (WEFT_SLOT_BYTES / step) * step;
}

static char *outgoing(const copy_loop *self, int peer)
{
    const weft_rounds *rounds = self->rounds;
    return self->in_pair_buffers ? weft_rounds_pair_buffer(rounds, peer)
                                 : chunk_in_slot(self, rounds->rank, rounds->round + 1);
}

static const char *incoming(const copy_loop *self, int peer)
{
    return self->in_pair_buffers ? weft_rounds_pair_buffer(self->rounds, peer)
                                 : chunk_in_slot(self, peer, self->rounds->round);
}

/* Stages `part` of the chunk that starts `skip` bytes into each block. */
static void stage(const copy_loop *self, size_t member, size_t skip, weft_span part)
{
    const weft_rounds *rounds = self->rounds;

    for (int peer = 0; peer < rounds->size; peer++) {
        const weft_span span = weft_span_window(rounds->sent[peer], skip + part.start, part.count);
        if (peer == rounds->rank || span.count == 0)
            continue;
        char *to = outgoing(self, peer) + part.start;
        const char *from = self->pipeline->src + span.start;
        if (self->swaps)
            weft_copier_copy(&self->copiers[member], false, to, from, span.count);
        else
            weft_copier_send(&self->copiers[member], to, from, span.count);
        if (!self->pipeline->scatters)
            return;
    }
}

/* This rank's own block comes straight from src. */
static const char *source_of(const copy_loop *self, int peer, size_t start)
{
    const weft_rounds *rounds = self->rounds;

    if (peer == rounds->rank)
        return self->pipeline->src + rounds->sent[peer].start + self->skip + start;
    if (self->pipeline->allocation)
        return self->pipeline->allocation + rounds->sources[peer] + start;
    return incoming(self, peer) + start;
}

static void deliver_sum(const copy_loop *self, size_t member, weft_span part)
{
    const weft_rounds *rounds = self->rounds;
    const weft_call *call = rounds->call;
    const weft_span span =
        weft_span_window(rounds->received[rounds->rank], self->skip + part.start, part.count);
    const bool non_temporal = weft_pipeline_bypasses_cache(self->pipeline);
    _Alignas(WEFT_CACHE_LINE) char sum[WEFT_STRIDE_BYTES];
    const void **inputs = weft_rounds_inputs(rounds, member);

    if (span.count == 0)
        return;
    for (int peer = 0; peer < rounds->size; peer++)
        inputs[peer] = source_of(self, peer, part.start);
    char *to = self->pipeline->dst + span.start;
    rounds->kernels->reduce(call->dtype, call->op, non_temporal ? sum : to, inputs,
                            (size_t)rounds->size, weft_rounds_elements(rounds, span.count));
    if (non_temporal)
        weft_copier_copy(&rounds->copier, true, to, sum, span.count);
}

static void deliver_copies(const copy_loop *self, weft_span part)
{
    const weft_rounds *rounds = self->rounds;
    const weft_pipeline *pipeline = self->pipeline;

    /* Each rank starts with itself, so that they do not all read one peer at once. */
    for (int step = 0, peer = rounds->rank; step < rounds->size; step++) {
        const weft_span span =
            weft_span_window(rounds->received[peer], self->skip + part.start, part.count);
        if (span.count > 0) {
            const char *from = source_of(self, peer, part.start);
            if (pipeline->dst + span.start != from)
                weft_copier_copy(&rounds->copier, pipeline->non_temporal,
                                 pipeline->dst + span.start, from, span.count);
        }
        peer = peer + 1 < rounds->size ? peer + 1 : 0;
    }
}

static void stage_first(void *context, size_t member, weft_span slice)
{
    stage(context, member, 0, slice);
}

/* Delivers a slice of the chunk, and stages that of the next if there is one. Alternating the two
 * by stride overlaps reads with writes. */
static void deliver_and_stage(void *context, size_t member, weft_span slice)
{
    const copy_loop *self = context;
    const weft_pipeline *pipeline = self->pipeline;
    const size_t next = self->skip + self->chunk;
    const bool has_next = next < pipeline->longest, interleaves = has_next && self->swaps;
    const size_t stride =
        interleaves || pipeline->non_temporal
            ? weft_copier_stride(&self->rounds->copier, pipeline->non_temporal, slice.count)
            : slice.count;

    for (size_t done = 0; done < slice.count; done += stride) {
        const weft_span part = weft_span_window(slice, done, stride);
        if (pipeline->reduces)
            deliver_sum(self, member, part);
        else
            deliver_copies(self, part);
        if (interleaves)
            stage(self, member, next, part);
    }
    if (has_next && !interleaves)
        stage(self, member, next, slice);
    if (pipeline->non_temporal && pipeline->team)
        weft_streaming_fence();
}

/* A one-way reader idles during the first chunk, and each further chunk costs a round. The two
 * balance at the geometric mean of the block and a round's cost. */
size_t weft_pipeline_chunk(const weft_rounds *rounds, const weft_pipeline *pipeline, size_t bytes,
                           size_t buffers)
{
    size_t most =
        weft_min(rounds->tuning.chunk_bytes * pipeline->threads, WEFT_SLOT_BYTES) / buffers;

    if (!pipeline->mutual && !rounds->tuning.is_oversubscribed)
        most = weft_min(most, (size_t)sqrt((double)bytes * ROUND_COST_BYTES) * pipeline->threads);
    return weft_even_chunk(bytes,
                           weft_max(most - most % WEFT_CACHE_LINE, WEFT_MIN_PAIR_BUFFER_BYTES));
}

weft_status weft_pipeline_run(weft_rounds *rounds, const weft_pipeline *pipeline)
{
    const size_t peers = (size_t)rounds->size - 1;
    const bool in_pair_buffers = peers == 1 ? pipeline->mutual : peers > 1 && pipeline->scatters;
    weft_copier copiers[WEFT_MAX_TEAM];
    copy_loop self = {rounds,
                      pipeline,
                      in_pair_buffers,
                      .swaps = in_pair_buffers && pipeline->mutual,
                      .chunk = pipeline->longest,
                      .copiers = pipeline->team ? copiers : &rounds->copier};

    for (size_t member = 0; pipeline->team && member < pipeline->team->size; member++)
        copiers[member] = rounds->copier;
    if (pipeline->allocation) {
        weft_pipeline_share(pipeline, deliver_and_stage, &self, self.chunk);
        return weft_rounds_exchange(rounds);
    }
    self.chunk = weft_pipeline_chunk(rounds, pipeline, self.chunk, in_pair_buffers ? peers : 1);
    weft_pipeline_share(pipeline, stage_first, &self, self.chunk);
    do {
        WEFT_TRY(weft_rounds_exchange(rounds));
        if (in_pair_buffers)
            weft_rounds_swap(rounds);
        weft_pipeline_share(pipeline, deliver_and_stage, &self, self.chunk);
        self.skip += self.chunk;
    } while (self.skip < pipeline->longest);
    return WEFT_OK;
}

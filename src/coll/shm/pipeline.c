/* The chunked copy loop, which moves blocks through shared memory, or reads them directly from
 * weft_alloc's buffers. */
#include "coll/shm/algorithms.h"

typedef struct copy_loop {
    weft_rounds *rounds;
    const weft_pipeline *pipeline;
    bool in_pair_buffers; /* each chunk has one reader; otherwise it is in the slot */
    bool swaps;           /* a rank overwrites the pair buffer as it reads it */
    size_t chunk;         /* bytes */
} copy_loop;

/* One-way chunks rotate through the slot's whole room. Lines that the reader's private cache has
 * evicted by then are twice as fast to overwrite. */
static size_t slot_offset(const copy_loop *self, uint64_t round)
{
    const size_t step = weft_round_up(self->chunk, WEFT_CACHE_LINE);

    if (self->pipeline->mutual || step == 0)
        return 0;
    return round / 2 % (WEFT_SLOT_ROOM / step) * step;
}

static char *outgoing(const copy_loop *self, int peer)
{
    return self->in_pair_buffers ? weft_rounds_pair_buffer(self->rounds, peer)
                                 : (char *)weft_rounds_outgoing(self->rounds, SIZE_MAX) +
                                       slot_offset(self, self->rounds->round + 1);
}

static const char *incoming(const copy_loop *self, int peer)
{
    return self->in_pair_buffers
               ? weft_rounds_pair_buffer(self->rounds, peer)
               : (const char *)weft_rounds_incoming(self->rounds, peer, SIZE_MAX) +
                     slot_offset(self, self->rounds->round);
}

/* `stage` and `deliver_*` move `part` of the chunk that starts `skip` bytes into each block. */
static void stage(const copy_loop *self, size_t skip, weft_span part)
{
    weft_rounds *rounds = self->rounds;

    for (int peer = 0; peer < rounds->size; peer++) {
        const weft_span span = weft_span_window(rounds->sent[peer], skip + part.start, part.count);
        if (peer == rounds->rank || span.count == 0)
            continue;
        char *to = outgoing(self, peer) + part.start;
        if (self->swaps)
            weft_copier_copy(&rounds->copier, false, to, self->pipeline->src + span.start,
                             span.count);
        else
            weft_copier_send(&rounds->copier, to, self->pipeline->src + span.start, span.count);
        if (!self->pipeline->scatters)
            return;
    }
}

/* This rank's own block comes straight from src. */
static const char *source_of(const copy_loop *self, int peer, size_t skip, size_t start)
{
    const weft_rounds *rounds = self->rounds;

    if (peer == rounds->rank)
        return self->pipeline->src + rounds->sent[peer].start + skip + start;
    return (self->pipeline->direct ? rounds->sources[peer] + skip : incoming(self, peer)) + start;
}

static void deliver_sum(const copy_loop *self, size_t skip, weft_span part)
{
    weft_rounds *rounds = self->rounds;
    const weft_call *call = rounds->call;
    const weft_span span =
        weft_span_window(rounds->received[rounds->rank], skip + part.start, part.count);
    const bool non_temporal = weft_pipeline_bypasses_cache(self->pipeline);
    _Alignas(WEFT_CACHE_LINE) char sum[WEFT_STRIDE_BYTES];

    if (span.count == 0)
        return;
    for (int peer = 0; peer < rounds->size; peer++)
        rounds->inputs[peer] = source_of(self, peer, skip, part.start);
    char *to = self->pipeline->dst + span.start;
    rounds->kernels->reduce(call->dtype, call->op, non_temporal ? sum : to, rounds->inputs,
                            (size_t)rounds->size, weft_rounds_elements(rounds, span.count));
    if (non_temporal)
        weft_copier_copy(&rounds->copier, true, to, sum, span.count);
}

static void deliver_copies(const copy_loop *self, size_t skip, weft_span part)
{
    const weft_rounds *rounds = self->rounds;
    const weft_pipeline *pipeline = self->pipeline;

    /* Each rank starts with itself, so that they do not all read one peer at once. */
    for (int step = 0, peer = rounds->rank; step < rounds->size; step++) {
        const weft_span span =
            weft_span_window(rounds->received[peer], skip + part.start, part.count);
        if (span.count > 0) {
            const char *from = source_of(self, peer, skip, part.start);
            if (pipeline->dst + span.start != from)
                weft_copier_copy(&rounds->copier, pipeline->non_temporal,
                                 pipeline->dst + span.start, from, span.count);
        }
        peer = peer + 1 < rounds->size ? peer + 1 : 0;
    }
}

/* Delivers the chunk of `bytes` at `skip`, and stages the next if there is one. Alternating the two
 * by stride overlaps reads with writes. */
static void deliver_and_stage(const copy_loop *self, size_t skip, size_t bytes)
{
    const weft_pipeline *pipeline = self->pipeline;
    const bool has_next = skip + bytes < pipeline->longest;
    const bool interleaves = has_next && self->swaps;
    const size_t stride = interleaves || pipeline->non_temporal ? WEFT_STRIDE_BYTES : bytes;

    for (size_t start = 0; start < bytes; start += stride) {
        const weft_span part = {start, weft_min(stride, bytes - start)};
        (pipeline->reduces ? deliver_sum : deliver_copies)(self, skip, part);
        if (interleaves)
            stage(self, skip + bytes, part);
    }
    if (has_next && !interleaves)
        stage(self, skip + bytes, (weft_span){0, bytes});
}

weft_status weft_pipeline_run(weft_rounds *rounds, const weft_pipeline *pipeline)
{
    const bool in_pair_buffers = rounds->size == 2 ? pipeline->mutual : pipeline->scatters;
    const weft_segment *segment = rounds->segment;
    const size_t chunk = weft_min(pipeline->longest, in_pair_buffers ? segment->pair_buffer_bytes
                                                                     : segment->slot_bytes);
    const copy_loop self = {rounds, pipeline, in_pair_buffers,
                            .swaps = in_pair_buffers && pipeline->mutual, chunk};
    size_t skip = 0;

    if (pipeline->direct) {
        deliver_and_stage(&self, 0, pipeline->longest);
        return weft_rounds_exchange(rounds);
    }
    stage(&self, 0, (weft_span){0, chunk});
    do {
        WEFT_TRY(weft_rounds_exchange(rounds));
        deliver_and_stage(&self, skip, chunk);
        skip += chunk;
    } while (skip < pipeline->longest);
    return WEFT_OK;
}

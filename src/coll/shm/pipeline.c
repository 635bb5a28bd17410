#include "coll/shm/pipeline.h"

typedef struct journey {
    weft_rounds *rounds;
    const weft_route *route;
    bool in_lanes; /* each piece has one reader; otherwise one in the slot serves all */
    bool trades;   /* what a rank reads from a lane, it replaces */
    size_t piece;  /* bytes */
} journey;

/* One-way pieces move along the slots. Lines that a reader's own cache has let go by then are twice
 * as fast to overwrite. */
static size_t place_in_slot(const journey *self, uint64_t round)
{
    const size_t step = weft_round_up(self->piece, WEFT_CACHE_LINE);

    if (self->route->mutual || step == 0)
        return 0;
    return round / 2 % (WEFT_SLOT_ROOM / step) * step;
}

static char *outgoing(const journey *self, int peer)
{
    return self->in_lanes ? weft_rounds_pair_buffer(self->rounds, peer)
                          : (char *)weft_rounds_outgoing(self->rounds, SIZE_MAX) +
                                place_in_slot(self, self->rounds->round + 1);
}

static const char *incoming(const journey *self, int peer)
{
    return self->in_lanes ? weft_rounds_pair_buffer(self->rounds, peer)
                          : (const char *)weft_rounds_incoming(self->rounds, peer, SIZE_MAX) +
                                place_in_slot(self, self->rounds->round);
}

/* These two move the `part` of the piece that starts `skip` bytes into each block. */
static void stage(const journey *self, size_t skip, weft_span part)
{
    weft_rounds *rounds = self->rounds;

    for (int peer = 0; peer < rounds->size; peer++) {
        const weft_span span = weft_span_window(rounds->sent[peer], skip + part.start, part.count);
        if (peer == rounds->rank || span.count == 0)
            continue;
        char *to = outgoing(self, peer) + part.start;
        if (self->trades)
            weft_copier_copy(&rounds->copier, false, to, self->route->src + span.start, span.count);
        else
            weft_copier_send(&rounds->copier, to, self->route->src + span.start, span.count);
        if (!self->route->scatters)
            return;
    }
}

/* This rank's own share comes straight from src. */
static const char *source_of(const journey *self, int peer, size_t skip, size_t start)
{
    const weft_rounds *rounds = self->rounds;

    if (peer == rounds->rank)
        return self->route->src + rounds->sent[peer].start + skip + start;
    return (self->route->direct ? rounds->sources[peer] + skip : incoming(self, peer)) + start;
}

static void deliver_sum(const journey *self, size_t skip, weft_span part)
{
    weft_rounds *rounds = self->rounds;
    const weft_call *call = rounds->call;
    const weft_span span =
        weft_span_window(rounds->received[rounds->rank], skip + part.start, part.count);
    const bool streams = weft_route_streams_sums(self->route);
    _Alignas(WEFT_CACHE_LINE) char sum[WEFT_STRIDE_BYTES];

    if (span.count == 0)
        return;
    for (int peer = 0; peer < rounds->size; peer++)
        rounds->pieces[peer] = source_of(self, peer, skip, part.start);
    char *to = self->route->dst + span.start;
    rounds->kernels->reduce(call->dtype, call->op, streams ? sum : to, rounds->pieces,
                            (size_t)rounds->size, weft_rounds_elements(rounds, span.count));
    if (streams)
        weft_copier_copy(&rounds->copier, true, to, sum, span.count);
}

static void deliver_copies(const journey *self, size_t skip, weft_span part)
{
    const weft_rounds *rounds = self->rounds;
    const weft_route *route = self->route;

    /* Each rank starts with itself, so that they do not all read one peer at once. */
    for (int step = 0, peer = rounds->rank; step < rounds->size; step++) {
        const weft_span span =
            weft_span_window(rounds->received[peer], skip + part.start, part.count);
        if (span.count > 0) {
            const char *from = source_of(self, peer, skip, part.start);
            if (route->dst + span.start != from)
                weft_copier_copy(&rounds->copier, route->uncached, route->dst + span.start, from,
                                 span.count);
        }
        peer = peer + 1 < rounds->size ? peer + 1 : 0;
    }
}

/* Delivers the piece of `bytes` at `skip`, and stages the next if there is one. Doing both stride
 * by stride overlaps reading memory with writing it. */
static void pass_on(const journey *self, size_t skip, size_t bytes)
{
    const weft_route *route = self->route;
    const bool goes_on = skip + bytes < route->longest;
    const bool interleaves = goes_on && self->trades;
    const size_t stride = interleaves || route->uncached ? WEFT_STRIDE_BYTES : bytes;

    for (size_t start = 0; start < bytes; start += stride) {
        const weft_span part = {start, weft_min(stride, bytes - start)};
        (route->reduces ? deliver_sum : deliver_copies)(self, skip, part);
        if (interleaves)
            stage(self, skip + bytes, part);
    }
    if (goes_on && !interleaves)
        stage(self, skip + bytes, (weft_span){0, bytes});
}

weft_status weft_route_run(weft_rounds *rounds, const weft_route *route)
{
    const bool in_lanes = rounds->size == 2 ? route->mutual : route->scatters;
    const weft_segment *segment = rounds->monitor->segment;
    const size_t piece =
        weft_min(route->longest, in_lanes ? segment->pair_buffer_bytes : segment->slot_bytes);
    const journey self = {rounds, route, in_lanes, .trades = in_lanes && route->mutual, piece};
    size_t skip = 0;

    if (route->direct) {
        pass_on(&self, 0, route->longest);
        return weft_rounds_exchange(rounds);
    }
    stage(&self, 0, (weft_span){0, piece});
    do {
        WEFT_TRY(weft_rounds_exchange(rounds));
        pass_on(&self, skip, piece);
        skip += piece;
    } while (skip < route->longest);
    return WEFT_OK;
}

/* A pipeline over the pieces of each part. Between two rounds a rank stages piece k of the others'
 * parts, reduces piece k-1 of its own, and collects piece k-2 of theirs. */
#include "coll/shm/reduce_scatter_allgather.h"

/* Longer than a copy's, since each has three parts to set up. */
enum { STRIDE_BYTES = 4 * WEFT_STRIDE_BYTES };

typedef struct pipeline {
    weft_rounds *rounds;
    const weft_route *route;
    const weft_span *parts;
    size_t piece; /* bytes */
    size_t step;
    bool receives;
} pipeline;

/* Terms travel in lanes, and sums in the slots. Two ranks keep both in their lanes, whose halves
 * change roles at each step: a sum replaces its term, and the next term replaces the sum. */
static char *place_of_term(const pipeline *self, int peer, size_t step)
{
    const bool is_pair = self->rounds->size == 2;
    return weft_rounds_pair_buffer(self->rounds, peer) + (is_pair ? step % 2 * self->piece : 0);
}

static char *place_of_own_sum(const pipeline *self)
{
    const weft_rounds *rounds = self->rounds;

    if (rounds->size > 2)
        return weft_rounds_outgoing(rounds, SIZE_MAX);
    return place_of_term(self, 1 - rounds->rank, self->route->direct ? 0 : self->step - 1);
}

static const char *place_of_sum(const pipeline *self, int peer)
{
    if (self->rounds->size > 2)
        return weft_rounds_incoming(self->rounds, peer, SIZE_MAX);
    return place_of_term(self, peer, self->route->direct ? 0 : self->step);
}

/* Where in the buffer that stride lies, of the piece of `rank`'s part that is `age` steps old. */
static weft_span locate(const pipeline *self, int rank, size_t age, weft_span stride)
{
    const size_t skip = (self->step - age) * self->piece + stride.start;
    return weft_span_window(self->parts[rank], skip, stride.count);
}

static void stage(const pipeline *self, weft_span stride)
{
    const weft_rounds *rounds = self->rounds;

    for (int peer = 0; peer < rounds->size; peer++) {
        const weft_span span = locate(self, peer, 0, stride);
        if (peer != rounds->rank)
            weft_copier_copy(&rounds->copier, false,
                             place_of_term(self, peer, self->step) + stride.start,
                             self->route->src + span.start, span.count);
    }
}

static void reduce(const pipeline *self, weft_span stride)
{
    weft_rounds *rounds = self->rounds;
    const weft_route *route = self->route;
    const weft_span span = locate(self, rounds->rank, 1, stride);
    char *sum = place_of_own_sum(self) + stride.start;

    for (int peer = 0; peer < rounds->size; peer++) {
        if (peer == rounds->rank)
            rounds->pieces[peer] = route->src + span.start;
        else if (route->direct)
            rounds->pieces[peer] = rounds->sources[peer] + span.start;
        else
            rounds->pieces[peer] = place_of_term(self, peer, self->step - 1) + stride.start;
    }
    rounds->kernels->reduce(rounds->call->dtype, rounds->call->op, sum, rounds->pieces,
                            (size_t)rounds->size, weft_rounds_elements(rounds, span.count));
    if (self->receives)
        weft_copier_copy(&rounds->copier, weft_route_streams_sums(route), route->dst + span.start,
                         sum, span.count);
}

static void collect(const pipeline *self, weft_span stride)
{
    const weft_rounds *rounds = self->rounds;
    /* On a direct route it is a peer that has just read these lines. */
    const bool streams =
        self->route->direct ? self->route->uncached : weft_route_streams_sums(self->route);

    for (int peer = 0; peer < rounds->size; peer++) {
        const weft_span span = locate(self, peer, 2, stride);
        if (peer != rounds->rank)
            weft_copier_copy(&rounds->copier, streams, self->route->dst + span.start,
                             place_of_sum(self, peer) + stride.start, span.count);
    }
}

/* In this order, because each may overwrite what the one before has read. */
static void take_step(const pipeline *self, size_t pieces)
{
    const bool collects = self->step >= 2 && self->receives;
    const bool reduces = self->step >= 1 && self->step <= pieces;
    const bool stages = self->step < pieces && !self->route->direct;
    const size_t most = reduces ? STRIDE_BYTES : self->piece;

    for (size_t start = 0; start < self->piece; start += most) {
        const weft_span stride = {start, weft_min(most, self->piece - start)};
        if (collects)
            collect(self, stride);
        if (reduces)
            reduce(self, stride);
        if (stages)
            stage(self, stride);
    }
}

weft_status weft_reduce_in_parts(weft_rounds *rounds, const weft_route *route)
{
    const size_t lane = rounds->monitor->segment->pair_buffer_bytes;
    const size_t part =
        weft_round_up(weft_divide_up(route->longest, (size_t)rounds->size), WEFT_CACHE_LINE);
    pipeline self = {rounds,
                     route,
                     .parts = rounds->sent,
                     .piece = weft_min(part, rounds->size == 2 ? lane / 2 : lane),
                     .step = route->direct ? 1 : 0,
                     .receives = rounds->received[rounds->rank].count > 0};
    const size_t pieces = weft_divide_up(part, self.piece);

    for (int rank = 0; rank < rounds->size; rank++)
        rounds->sent[rank] =
            weft_span_window((weft_span){0, route->longest}, (size_t)rank * part, part);
    for (; self.step <= pieces; self.step++) {
        take_step(&self, pieces);
        WEFT_TRY(weft_rounds_exchange(rounds));
    }
    take_step(&self, pieces);
    return WEFT_OK;
}

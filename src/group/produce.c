/* On a back end that takes no producer, each piece is an ordinary float32 reduction. A second
 * thread runs those, so that a piece travels while the next ones are made. */
#include "group/produce.h"

#include "group/submit.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* Nothing hides the last piece's journey, and each piece pays the network's latency. */
    LEAST_PIECE_FLOATS = 1 << 15,
    MOST_PIECE_FLOATS = 1 << 18,
    WANTED_PIECES = 16,
    /* A producer may make a few pieces in a burst, and then none for long. */
    PIECES_IN_FLIGHT = 4,
};

typedef struct flight {
    weft_group *group;
    weft_call call;
    weft_span piece;
    float *floats;
    int64_t *counts; /* with owners: how many of the floats go to each rank */
    weft_work *work; /* while the second thread has it */
} flight;

typedef struct pipeline {
    weft_group *group;
    const weft_call *call;
    const weft_producer *producer;
    size_t piece_floats, pieces;
    weft_stream *carrier; /* NULL if there is only one piece */
    float *spare;         /* with owners: a piece before it is sorted */
    size_t *places;       /* with owners: where each rank's next run goes */
    flight flights[PIECES_IN_FLIGHT];
} pipeline;

weft_status weft_group_refuse_routine(weft_group *group, const weft_call *call, weft_status status)
{
    return weft_refuse_in_turn(group, call, weft_in(weft_shape_of(call)->name, status));
}

static weft_status carry(void *context)
{
    const flight *self = context;
    return self->group->backend->run(self->group->state, &self->call);
}

/* A reduce-scatter wants each rank's floats together. */
static void sort_by_owner(const pipeline *line, flight *self)
{
    const size_t ranks = (size_t)line->group->size;
    int owner;

    memset(self->counts, 0, ranks * sizeof *self->counts);
    for (weft_span rest = self->piece; rest.count > 0;) {
        const weft_span run = weft_producer_take_run(line->producer, &rest, &owner);
        self->counts[owner] += (int64_t)run.count;
    }
    for (size_t rank = 0, place = 0; rank < ranks; place += (size_t)self->counts[rank++])
        line->places[rank] = place;
    for (weft_span rest = self->piece; rest.count > 0;) {
        const weft_span run = weft_producer_take_run(line->producer, &rest, &owner);
        memcpy(self->floats + line->places[owner], line->spare + (run.start - self->piece.start),
               run.count * sizeof(float));
        line->places[owner] += run.count;
    }
}

static weft_status launch(pipeline *line, flight *self, size_t index)
{
    const weft_producer *producer = line->producer;

    self->piece = weft_span_window((weft_span){0, producer->count}, index * line->piece_floats,
                                   line->piece_floats);
    self->call = (weft_call){.kind = WEFT_CALL_ALL_REDUCE,
                             .dtype = WEFT_FLOAT32,
                             .src = (char *)self->floats,
                             .dst = (char *)self->floats,
                             .count = self->piece.count,
                             .sequence = line->call->sequence,
                             .timeout_ms = line->call->timeout_ms};
    producer->produce(producer->context, self->piece,
                      producer->find_owner ? line->spare : self->floats);
    if (producer->find_owner) {
        sort_by_owner(line, self);
        self->call.kind = WEFT_CALL_REDUCE_SCATTER_V;
        self->call.dst = (char *)(self->floats + line->piece_floats);
        self->call.count = 0;
        self->call.table = self->counts;
        self->call.table_count = (size_t)line->group->size;
    }
    if (!line->carrier)
        return carry(self);
    const weft_status status = weft_stream_run(line->carrier, carry, self, &self->work);
    return status == WEFT_OK
               ? WEFT_OK
               : weft_group_break(line->group, weft_shape_of(line->call)->name, status);
}

static weft_status land(const pipeline *line, flight *self)
{
    const weft_producer *producer = line->producer;
    const void *sums = self->call.dst;
    weft_work *work = self->work;

    self->work = NULL;
    if (work)
        WEFT_TRY(weft_group_await(line->group, weft_shape_of(line->call)->name, work));
    for (weft_span rest = self->piece; rest.count > 0;) {
        int owner = line->group->rank;
        const weft_span run = weft_producer_take_run(producer, &rest, &owner);
        if (owner == line->group->rank) {
            producer->consume(producer->context, run, &sums, 1);
            sums = (const float *)sums + run.count;
        }
    }
    producer->finish(producer->context);
    return WEFT_OK;
}

static weft_status run_pipeline(pipeline *line)
{
    size_t landed = 0;

    WEFT_TRY(line->group->backend->run(line->group->state, line->call));
    for (size_t index = 0; index < line->pieces; index++) {
        if (index - landed == PIECES_IN_FLIGHT)
            WEFT_TRY(land(line, &line->flights[landed++ % PIECES_IN_FLIGHT]));
        WEFT_TRY(launch(line, &line->flights[index % PIECES_IN_FLIGHT], index));
    }
    while (landed < line->pieces)
        WEFT_TRY(land(line, &line->flights[landed++ % PIECES_IN_FLIGHT]));
    return WEFT_OK;
}

/* One block holds the counts and places, and then the floats. With owners a flight has two pieces'
 * room, for its src and its dst. */
static void *find_memory(pipeline *line)
{
    const bool owned = line->producer->find_owner;
    const size_t flights = weft_min(line->pieces, PIECES_IN_FLIGHT);
    const size_t ranks = (size_t)line->group->size, each = (1 + owned) * line->piece_floats;
    const size_t tables = weft_round_up((flights + 1) * ranks * sizeof(int64_t), WEFT_CACHE_LINE);
    const size_t bytes = tables + (flights * each + owned * line->piece_floats) * sizeof(float);
    char *memory = aligned_alloc(WEFT_CACHE_LINE, bytes);

    if (!memory) {
        weft_describe("cannot allocate %zu bytes for the pieces in flight", bytes);
        return NULL;
    }
    float *floats = (float *)(memory + tables);
    for (size_t i = 0; i < flights; i++)
        line->flights[i] = (flight){line->group, .floats = floats + i * each,
                                    .counts = (int64_t *)memory + i * ranks};
    line->places = (size_t *)((int64_t *)memory + flights * ranks);
    line->spare = floats + flights * each;
    return memory;
}

static weft_status produce_in_pipeline(weft_group *group, const weft_call *call,
                                       const weft_producer *producer)
{
    const size_t wanted =
        weft_min(weft_max(producer->count / WANTED_PIECES, LEAST_PIECE_FLOATS), MOST_PIECE_FLOATS);
    pipeline line = {group, call, producer, weft_round_up(wanted, WEFT_CHUNK_GRAIN)};

    line.pieces = weft_divide_up(producer->count, line.piece_floats);
    void *memory = find_memory(&line);
    weft_status status = memory ? WEFT_OK : WEFT_ERR_RESOURCE;
    if (status == WEFT_OK && line.pieces > 1)
        status = weft_stream_acquire(WEFT_HOST, WEFT_PRIORITY_HIGH, &line.carrier);
    status =
        status == WEFT_OK ? run_pipeline(&line) : weft_group_refuse_routine(group, call, status);

    /* What is still in flight ends at once, since a failure then has broken the group. */
    for (flight *each = line.flights; each < line.flights + PIECES_IN_FLIGHT; each++) {
        if (each->work) {
            weft_work_join(each->work);
            weft_work_release(each->work);
        }
    }
    if (line.carrier)
        weft_stream_release(line.carrier);
    free(memory);
    return status;
}

/* As an all-reduce of the whole sequence counts, or a reduce-scatter. */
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
    atomic_fetch_add_explicit(&group->bytes_sent, sent * sizeof(float), memory_order_relaxed);
    atomic_fetch_add_explicit(&group->bytes_received, peers * own * sizeof(float),
                              memory_order_relaxed);
}

weft_status weft_group_produce(weft_group *group, const weft_call *call,
                               const weft_producer *producer)
{
    const weft_status status = group->backend->produce
                                   ? group->backend->produce(group->state, call, producer)
                                   : produce_in_pipeline(group, call, producer);

    if (status != WEFT_UNPAIRED) /* it would count twice */
        count_bytes(group, producer);
    return status;
}

/* A long sum divides a rank's two slots into four buffers. Each step fills one buffer, and reads
 * the buffers of two steps before. A rank may so be a step ahead of the others, and the jitter of
 * their computing does not accumulate. */
#include "coll/shm/algorithms.h"

enum {
    /* Of a slot. A round's data then fits the second-level cache, beside the product's. */
    USED_BYTES = 128 << 10,
    DELAY = 2,
    BUFFERS = 2 * DELAY,
    /* Up to this, one round in which every rank adds everything beats sharing the work. */
    MAX_UNSPLIT_FLOATS = 1024,
    /* In ping-pong each rank idles for a step or two, at the start or at the end. */
    MIN_PING_PONG_CHUNKS = 48,
};

typedef struct sum {
    weft_rounds *rounds;
    const weft_producer *producer;
    /* Each rank reduces one part of a chunk, and publishes that sum along with a later chunk. */
    bool in_parts;
    size_t buffer_floats, chunk_floats;
} sum;

static size_t slot_floats(const weft_rounds *rounds)
{
    const size_t for_all = (size_t)rounds->size * WEFT_MIN_PAIR_BUFFER_BYTES;
    return weft_min(weft_max(USED_BYTES, for_all), WEFT_SLOT_BYTES) / sizeof(float);
}

/* Gives the producer this rank's share of `chunk`, whose inputs are in `rounds->inputs`. */
static void consume(weft_rounds *rounds, const weft_producer *producer, weft_span chunk)
{
    for (weft_span rest = chunk; rest.count > 0;) {
        int owner = rounds->rank;
        const weft_span run = weft_producer_take_run(producer, &rest, &owner);

        if (owner == rounds->rank)
            producer->consume(producer->context, run, rounds->inputs, (size_t)rounds->size);
        for (int rank = 0; rank < rounds->size; rank++)
            rounds->inputs[rank] = (const float *)rounds->inputs[rank] + run.count;
    }
}

static weft_status sum_in_one_round(weft_rounds *rounds, const weft_producer *producer)
{
    const weft_span all = {0, producer->count};

    producer->produce(producer->context, all, weft_rounds_outgoing(rounds, SIZE_MAX));
    WEFT_TRY(weft_rounds_exchange(rounds));
    for (int rank = 0; rank < rounds->size; rank++)
        rounds->inputs[rank] = weft_rounds_incoming(rounds, rank, SIZE_MAX);
    consume(rounds, producer, all);
    producer->finish(producer->context);
    return WEFT_OK;
}

static float *buffer_of(const sum *self, int rank, size_t step)
{
    return (float *)weft_slots_slot(&self->rounds->slots, rank, step, WEFT_SLOT_BYTES) +
           step / 2 % 2 * self->buffer_floats;
}

static weft_span chunk_of(const sum *self, size_t step)
{
    return weft_span_window((weft_span){0, self->producer->count}, step * self->chunk_floats,
                            self->chunk_floats);
}

static size_t part_floats(const weft_rounds *rounds, size_t floats)
{
    return weft_round_up(weft_divide_up(floats, (size_t)rounds->size),
                         WEFT_CACHE_LINE / sizeof(float));
}

static weft_span part_of(const weft_rounds *rounds, weft_span chunk, int rank)
{
    const size_t each = part_floats(rounds, chunk.count);
    return weft_span_window(chunk, (size_t)rank * each, each);
}

static void gather_parts(const sum *self, size_t step)
{
    const weft_rounds *rounds = self->rounds;

    /* Each rank starts with itself, so that they do not all read one peer at once. */
    for (int i = 0; i < rounds->size; i++) {
        const int peer = (rounds->rank + i) % rounds->size;
        const void *sums = buffer_of(self, peer, step) + self->chunk_floats;
        self->producer->consume(self->producer->context,
                                part_of(rounds, chunk_of(self, step - DELAY), peer), &sums, 1);
    }
}

/* Takes what all ranks published in `step`. */
static void take(const sum *self, size_t step)
{
    weft_rounds *rounds = self->rounds;
    const weft_span chunk = chunk_of(self, step);
    const weft_span mine = self->in_parts ? part_of(rounds, chunk, rounds->rank) : chunk;

    for (int rank = 0; rank < rounds->size; rank++)
        rounds->inputs[rank] = buffer_of(self, rank, step) + (mine.start - chunk.start);
    if (!self->in_parts) {
        consume(rounds, self->producer, chunk);
        return;
    }
    rounds->kernels->reduce(WEFT_FLOAT32, WEFT_SUM,
                            buffer_of(self, rounds->rank, step + DELAY) + self->chunk_floats,
                            rounds->inputs, (size_t)rounds->size, mine.count);
    if (step >= DELAY)
        gather_parts(self, step);
}

static void step_in_parallel(const sum *self, size_t step)
{
    const weft_producer *producer = self->producer;

    if (step >= DELAY)
        take(self, step - DELAY);
    producer->produce(producer->context, chunk_of(self, step),
                      buffer_of(self, self->rounds->rank, step));
    producer->finish(producer->context);
}

/* Rank 0's buffers go to rank 1 and back. */
static void step_ping_pong(const sum *self, size_t step)
{
    const weft_producer *producer = self->producer;

    if (self->rounds->rank == 0)
        producer->ping_pong_first(
            producer->context, step >= BUFFERS ? chunk_of(self, step - BUFFERS) : (weft_span){0, 0},
            chunk_of(self, step), buffer_of(self, 0, step));
    else if (step >= DELAY)
        producer->ping_pong_second(producer->context, chunk_of(self, step - DELAY),
                                   buffer_of(self, 0, step - DELAY));
}

static weft_status sum_in_steps(weft_rounds *rounds, const weft_producer *producer, bool in_parts)
{
    const size_t buffer = slot_floats(rounds) / 2;
    const size_t room = in_parts ? buffer - part_floats(rounds, buffer) : buffer;
    const sum self = {rounds, producer, in_parts, buffer, room - room % WEFT_CHUNK_GRAIN};
    const size_t chunks = weft_divide_up(producer->count, self.chunk_floats);
    bool ping_pong =
        rounds->size == 2 && producer->ping_pong_first && chunks >= MIN_PING_PONG_CHUNKS;

    /* The first round frees both slots, and the last gives them back to ordinary rounds. */
    *(bool *)weft_rounds_outgoing(rounds, sizeof ping_pong) = ping_pong;
    WEFT_TRY(weft_rounds_exchange(rounds));
    ping_pong = ping_pong &&
                *(const bool *)weft_rounds_incoming(rounds, 1 - rounds->rank, sizeof ping_pong);

    const size_t steps = chunks + (in_parts || ping_pong ? BUFFERS : DELAY);
    for (size_t step = 0; step < steps; step++) {
        (ping_pong ? step_ping_pong : step_in_parallel)(&self, step);
        WEFT_TRY(step + 1 < steps ? weft_rounds_run_ahead(rounds) : weft_rounds_exchange(rounds));
    }
    return WEFT_OK;
}

weft_status weft_shm_produce(weft_rounds *rounds, const weft_call *call,
                             const weft_producer *producer)
{
    const bool in_parts =
        !producer->find_owner && rounds->size > 2 && producer->count > MAX_UNSPLIT_FLOATS;

    WEFT_TRY(weft_rounds_begin(rounds, call));
    /* Ranks that decide this differently have different headers, and go no further. */
    if (in_parts || producer->count > slot_floats(rounds))
        return sum_in_steps(rounds, producer, in_parts);
    return sum_in_one_round(rounds, producer);
}

/* Each rank composes all runs' maps for its share of the heads, between two all-to-alls. After an
 * all-gather, every rank would hold and compose the maps of all. */
#include "recurrence/states.h"

#include <weft/collectives.h>

#include <string.h>

static size_t heads_of(const weft_state_exchange *exchange, size_t rank)
{
    return weft_span_part((weft_span){0, exchange->heads}, rank, exchange->plan->shards.ranks)
        .count;
}

static size_t own_rank(const weft_state_exchange *exchange)
{
    return (size_t)exchange->plan->group->rank;
}

void weft_states_lay_out(weft_state_exchange *exchange, weft_arena *arena)
{
    const weft_shards *shards = &exchange->plan->shards;
    const size_t rank = own_rank(exchange), runs = shards->first_run[shards->ranks];
    const size_t own = exchange->heads * weft_shard_of(shards, rank, 1).run_count;
    const size_t composed = heads_of(exchange, rank) * runs;
    const size_t map_bytes = weft_map_floats(exchange) * sizeof(float);

    exchange->own_maps = weft_arena_take(arena, own * map_bytes);
    exchange->maps = weft_arena_take(arena, composed * map_bytes);
    exchange->states =
        weft_arena_take(arena, composed * weft_state_floats(exchange) * sizeof(float));
    exchange->order = weft_arena_take(arena, runs * sizeof *exchange->order);
    exchange->counts = weft_arena_take(arena, 2 * shards->ranks * sizeof *exchange->counts);
}

static int by_position(const void *left, const void *right)
{
    const weft_run_place *a = left, *b = right;
    return (a->position > b->position) - (a->position < b->position);
}

static size_t sort_runs(const weft_state_exchange *exchange)
{
    const weft_shards *shards = &exchange->plan->shards;
    size_t count = 0;

    for (size_t rank = 0; rank < shards->ranks; rank++) {
        const weft_shard shard = weft_shard_of(shards, rank, 1);
        for (size_t index = 0; index < shard.run_count; index++)
            exchange->order[count++] = (weft_run_place){shard.runs[index].start, rank, index};
    }
    qsort(exchange->order, count, sizeof *exchange->order, by_position);
    return count;
}

/* A factor of 0 keeps even a NaN from the next document. */
static void apply(const weft_state_exchange *exchange, float *to, const weft_state_map *map,
                  const float *from)
{
    weft_axpy_kernel *axpy = exchange->compute.kernels->axpy;
    const size_t size = exchange->key_size, width = exchange->value_size;
    const float *transposed = map->matrices + size * width;

    memcpy(to, map->matrices, size * width * sizeof *to);
    if (map->factor == 0)
        return;
    if (!exchange->has_matrices) {
        axpy(WEFT_FLOAT32, to, map->factor, from, size * width);
        return;
    }
    for (size_t row = 0; row < size; row++)
        for (size_t i = 0; i < size; i++)
            axpy(WEFT_FLOAT32, to + row * width, map->factor * transposed[i * size + row],
                 from + i * width, width);
}

static void compose(const weft_state_exchange *exchange, size_t head, size_t runs, bool backward)
{
    const size_t heads = heads_of(exchange, own_rank(exchange));
    const size_t floats = weft_state_floats(exchange);
    size_t before = 0;

    for (size_t step = 0; step < runs; step++) {
        const weft_run_place run = exchange->order[backward ? runs - 1 - step : step];
        const weft_shard shard = weft_shard_of(&exchange->plan->shards, run.rank, 1);
        const size_t at = shard.first_run * heads + head * shard.run_count + run.index;
        float *state = exchange->states + at * floats;

        if (step == 0)
            memset(state, 0, floats * sizeof *state);
        else
            apply(exchange, state,
                  (const weft_state_map *)(exchange->maps + before * weft_map_floats(exchange)),
                  exchange->states + before * floats);
        before = at;
    }
}

/* Moves `floats` for each head and run, between the run's rank and the head's. */
static weft_status move(const weft_state_exchange *exchange, float *of_runs, float *of_heads,
                        size_t floats, bool to_heads)
{
    const weft_shards *shards = &exchange->plan->shards;
    const size_t own = own_rank(exchange), own_runs = weft_shard_of(shards, own, 1).run_count;
    int64_t *counts[2] = {exchange->counts, exchange->counts + shards->ranks};
    weft_buffer sides[2] = {{of_runs, 0, WEFT_FLOAT32}, {of_heads, 0, WEFT_FLOAT32}};

    for (size_t rank = 0; rank < shards->ranks; rank++) {
        const size_t items[2] = {heads_of(exchange, rank) * own_runs,
                                 heads_of(exchange, own) *
                                     weft_shard_of(shards, rank, 1).run_count};
        for (size_t side = 0; side < 2; side++) {
            counts[side][rank] = (int64_t)(items[side] * floats);
            sides[side].count += items[side] * floats;
        }
    }
    return weft_all_to_all_v(exchange->plan->group, sides[!to_heads], sides[to_heads],
                             counts[!to_heads], counts[to_heads], shards->ranks, NULL);
}

weft_status weft_states_exchange(const weft_state_exchange *exchange, bool backward, float *states)
{
    const size_t runs = sort_runs(exchange), heads = heads_of(exchange, own_rank(exchange));

    WEFT_TRY(move(exchange, exchange->own_maps, exchange->maps, weft_map_floats(exchange), true));
#pragma omp parallel for num_threads(exchange->compute.threads)
    for (size_t head = 0; head < heads; head++)
        compose(exchange, head, runs, backward);
    return move(exchange, states, exchange->states, weft_state_floats(exchange), false);
}

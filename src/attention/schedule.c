#include "attention/schedule.h"

weft_status weft_schedule_set_mask(weft_schedule *schedule, const weft_shards *shards,
                                   const weft_mask *mask)
{
    const weft_shard all = weft_shard_of(shards, 0, shards->ranks);

    if (!schedule->ranges &&
        !(schedule->ranges = weft_calloc(all.run_count * sizeof(weft_key_range), "a schedule")))
        return WEFT_ERR_RESOURCE;
    schedule->mask = *mask;
    schedule->team_size = 0;
    for (size_t run = 0; run < all.run_count; run++)
        schedule->ranges[run] = weft_mask_key_range(mask, all.runs[run]);
    return WEFT_OK;
}

/* Selects, in each of the owner's runs, the keys from the first that `user` sees to the last. */
static weft_selection select_keys(weft_schedule *schedule, weft_shard owner, weft_shard user)
{
    weft_span *runs = weft_arena_take(&schedule->arena, owner.run_count * sizeof *runs);
    size_t *rows = weft_arena_take(&schedule->arena, owner.run_count * sizeof *rows);
    const weft_key_range *ranges = schedule->ranges + user.first_run;
    weft_selection keys = {.runs = runs, .rows = rows};

    for (size_t run = 0, row = 0; runs && rows && run < owner.run_count; run++) {
        const weft_span whole = owner.runs[run];
        weft_span seen = {0};

        for (size_t i = 0; i < user.run_count; i++)
            seen = weft_span_hull(seen, weft_span_overlap(whole, ranges[i].keys));
        if (seen.count > 0) {
            rows[keys.run_count] = row + seen.start - whole.start;
            runs[keys.run_count++] = seen;
            keys.tokens += seen.count;
        }
        row += whole.count;
    }
    return keys;
}

/* No tile spans two runs, whose keys may be far apart. */
static size_t cut_tiles(weft_shard shard, weft_span *tiles)
{
    size_t count = 0;

    for (size_t run = 0, row = 0; run < shard.run_count; row += shard.runs[run++].count)
        count +=
            weft_tiles_cut((weft_span){row, shard.runs[run].count}, tiles ? tiles + count : NULL);
    return count;
}

static void make_queries(weft_schedule *schedule, weft_shard own)
{
    const size_t rows = schedule->mask.rows, bytes = rows * own.tokens * sizeof(int32_t);
    int32_t *first_key = weft_arena_take(&schedule->arena, bytes);
    int32_t *end_key = weft_arena_take(&schedule->arena, bytes);
    int32_t *positions = weft_arena_take(&schedule->arena, own.tokens * sizeof *positions);
    weft_span *tiles = weft_arena_take(&schedule->arena, cut_tiles(own, NULL) * sizeof *tiles);

    if (first_key && end_key)
        weft_mask_write(&schedule->mask, own.runs, own.tokens, first_key, end_key);
    for (size_t run = 0, row = 0; positions && run < own.run_count; run++)
        for (size_t i = 0; i < own.runs[run].count; i++)
            positions[row++] = (int32_t)(own.runs[run].start + i);
    schedule->queries = (weft_queries){
        own.tokens, rows, first_key, end_key, tiles, cut_tiles(own, tiles), positions};
}

static void make_steps(weft_schedule *schedule, const weft_shards *shards, size_t rank,
                       size_t team_size)
{
    const size_t ranks = shards->ranks, first = rank / team_size * team_size;
    const size_t steps = ranks / team_size;
    const weft_shard own = weft_shard_of(shards, first, team_size);

    make_queries(schedule, own);
    schedule->recv_keys = weft_arena_take(&schedule->arena, steps * sizeof(weft_selection));
    schedule->send_keys = weft_arena_take(&schedule->arena, steps * sizeof(weft_selection));
    for (size_t step = 0; step < steps; step++) {
        const size_t back = (first + ranks - step * team_size) % ranks;
        const size_t ahead = (first + step * team_size) % ranks;
        const weft_selection recv_keys =
            select_keys(schedule, weft_shard_of(shards, back, team_size), own);
        const weft_selection send_keys =
            select_keys(schedule, own, weft_shard_of(shards, ahead, team_size));
        if (schedule->recv_keys && schedule->send_keys) {
            schedule->recv_keys[step] = recv_keys;
            schedule->send_keys[step] = send_keys;
        }
    }
}

weft_status weft_schedule_set_team(weft_schedule *schedule, const weft_shards *shards, size_t rank,
                                   size_t team_size)
{
    if (schedule->team_size == team_size)
        return WEFT_OK;
    schedule->team_size = 0;
    free(schedule->arena.memory);
    schedule->arena = (weft_arena){0};
    make_steps(schedule, shards, rank, team_size);
    WEFT_TRY(weft_arena_reserve(&schedule->arena));
    make_steps(schedule, shards, rank, team_size);
    schedule->team_size = team_size;
    return WEFT_OK;
}

void weft_schedule_close(weft_schedule *schedule)
{
    free(schedule->ranges);
    free(schedule->arena.memory);
}

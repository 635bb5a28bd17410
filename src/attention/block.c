/* The public one-rank kernel and merge, for callers that move the keys themselves. */
#include "attention/local.h"
#include "attention/mask.h"
#include "base/settings.h"

#include <inttypes.h>

typedef struct problem {
    weft_attention_block block;
    weft_local local;
    weft_view given[WEFT_ROLES];
    int32_t *first_key, *end_key, *positions; /* the intervals count positions, not rows */
    weft_span *tiles;
    void *packed;
    float *grads;
} problem;

static weft_status read_problem(problem *self, const weft_attention_block *given,
                                const weft_attention_args *given_args)
{
    weft_attention_block *block = &self->block;
    weft_local *local = &self->local;
    weft_attention_args args;

    if (!given)
        return weft_fail(WEFT_ERR_INVALID, "block is NULL");
    WEFT_TRY(weft_read_options(given, block, sizeof *block, "block"));
    WEFT_TRY(weft_check_range("queries", block->queries, 0, INT32_MAX));
    WEFT_TRY(weft_check_range("keys", block->keys, 0, INT32_MAX));
    WEFT_TRY(weft_check_range("interval_rows", block->interval_rows, 0, INT32_MAX));
    WEFT_TRY(
        weft_check_range("query_position", block->query_position, 0, INT32_MAX - block->queries));
    WEFT_TRY(weft_check_range("key_position", block->key_position, 0, INT32_MAX - block->keys));
    const bool masked = block->first_key || block->end_key;
    const size_t queries = (size_t)block->queries, keys = (size_t)block->keys;
    const size_t rows = masked ? weft_max((size_t)block->interval_rows, 1) : 1;

    WEFT_TRY(weft_shape_read(&local->shape, given_args, &args, weft_max(queries, keys), rows));
    WEFT_TRY(weft_kernels_select(&local->shape.compute.kernels));
    if (args.window != 0)
        return weft_fail(WEFT_ERR_INVALID,
                         "window is %" PRId64 ", but must be 0: the block's intervals are its mask",
                         args.window);
    if (masked)
        WEFT_TRY(weft_intervals_check(block->first_key, block->end_key, rows, queries, keys));
    local->queries = (weft_queries){queries, rows};
    local->keys = keys;
    return weft_shape_views(&local->shape, &args, local->backward, queries, keys, self->given);
}

static void lay_out(problem *self, weft_arena *arena)
{
    weft_local *local = &self->local;
    const weft_span queries = {0, local->queries.tokens};
    const size_t bytes = queries.count * sizeof(int32_t);

    weft_local_lay_out(local, self->given, arena);
    self->first_key = weft_arena_take(arena, local->queries.mask_rows * bytes);
    self->end_key = weft_arena_take(arena, local->queries.mask_rows * bytes);
    self->positions = weft_arena_take(arena, bytes);
    self->tiles = weft_arena_take(arena, weft_tiles_cut(queries, NULL) * sizeof(weft_span));
    self->packed = weft_arena_take(arena, weft_block_elements(local, local->keys) *
                                              weft_dtype_size(local->shape.dtype));
    self->grads = weft_arena_take(
        arena, local->backward ? weft_grad_floats(local, local->keys) * sizeof(float) : 0);
}

static void describe_queries(problem *self)
{
    const weft_attention_block *block = &self->block;
    weft_queries *queries = &self->local.queries;

    queries->tiles = self->tiles;
    queries->tile_count = weft_tiles_cut((weft_span){0, queries->tokens}, self->tiles);
    for (size_t i = 0; i < queries->mask_rows * queries->tokens; i++) {
        self->first_key[i] =
            (int32_t)(block->key_position + (block->first_key ? block->first_key[i] : 0));
        self->end_key[i] =
            (int32_t)(block->key_position + (block->end_key ? block->end_key[i] : block->keys));
    }
    for (size_t i = 0; i < queries->tokens; i++)
        self->positions[i] = (int32_t)((size_t)block->query_position + i);
    queries->first_key = self->first_key;
    queries->end_key = self->end_key;
    queries->positions = self->positions;
}

static weft_status run_block(const weft_attention_block *block, const weft_attention_args *args,
                             bool backward)
{
    problem self = {.local = {.backward = backward, .only_block = true}};
    const weft_local *local = &self.local;
    weft_arena arena = {0};

    WEFT_TRY(read_problem(&self, block, args));
    lay_out(&self, &arena);
    WEFT_TRY(weft_arena_reserve(&arena));
    lay_out(&self, &arena);
    describe_queries(&self);

    const weft_span positions = {(size_t)self.block.key_position, local->keys};
    const weft_selection keys = {local->keys, 1, &positions, &(size_t){0}};
    weft_local_find_delta(local, self.given);
    weft_local_begin(local);
    weft_local_attend(local, &keys, weft_local_pack_own(local, &keys, self.packed), self.grads);
    if (backward)
        weft_local_add_grads(local, &keys, self.grads);
    weft_local_round_results(local, self.given);
    free(arena.memory);
    return WEFT_OK;
}

weft_status weft_attention_block_forward(const weft_attention_block *block,
                                         const weft_attention_args *args)
{
    return weft_in("attention_block_forward", run_block(block, args, false));
}

weft_status weft_attention_block_backward(const weft_attention_block *block,
                                          const weft_attention_args *args)
{
    return weft_in("attention_block_backward", run_block(block, args, true));
}

weft_status weft_attention_merge(int64_t rows, int64_t head_size, float *out, float *lse,
                                 const float *other_out, const float *other_lse)
{
    const char *name = "attention_merge";

    WEFT_TRY(weft_in(name, weft_check_range("rows", rows, 0, INT64_MAX / WEFT_MAX_HEAD_SIZE)));
    WEFT_TRY(weft_in(name, weft_check_range("head_size", head_size, 1, WEFT_MAX_HEAD_SIZE)));
    if (rows > 0 && !(out && lse && other_out && other_lse))
        return weft_fail(WEFT_ERR_INVALID, "%s: an array is NULL, but must hold %" PRId64 " rows",
                         name, rows);

    for (int64_t row = 0; row < rows; row++) {
        float old_factor, other_factor;

        if (other_lse[row] == -INFINITY)
            continue;
        weft_merge_factors(&lse[row], other_lse[row] * M_LOG2E, 1, &old_factor, &other_factor);
        for (int64_t at = row * head_size; at < (row + 1) * head_size; at++)
            out[at] = out[at] * old_factor + other_out[at] * other_factor;
    }
    return WEFT_OK;
}

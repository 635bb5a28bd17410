#include "attention/local.h"

#include "base/threads.h"

#include <weft/trace.h>

#include <string.h>

enum {
    /* The backward pass partitions each head until there are this many tasks. */
    ENOUGH_TASKS = 32,
    /* Each partition keeps at least this many keys, to amortise packing a query tile. */
    MIN_PART_KEYS = 1536,
};

weft_span weft_heads_of(const weft_shape *shape, size_t member, size_t team_size)
{
    return weft_span_part((weft_span){0, shape->batch * shape->heads}, member, team_size);
}

weft_span weft_kv_heads_of(const weft_shape *shape, weft_span heads)
{
    const size_t group = shape->heads / shape->kv_heads, first = heads.start / group;
    return (weft_span){
        first, heads.count > 0 ? weft_divide_up(heads.start + heads.count, group) - first : 0};
}

/* The short tile is the first, which under a causal mask has the least work. */
size_t weft_tiles_cut(weft_span tokens, weft_span *tiles)
{
    const size_t count = weft_divide_up(tokens.count, WEFT_TILE_QUERIES);

    for (size_t i = count, left = tokens.count; tiles && i > 0; i--) {
        const size_t queries = weft_min(left, WEFT_TILE_QUERIES);

        left -= queries;
        tiles[i - 1] = (weft_span){tokens.start + left, queries};
    }
    return count;
}

static weft_roles results_of(const weft_local *local)
{
    return local->backward ? WEFT_BACKWARD_RESULTS : WEFT_FORWARD_RESULTS;
}

/* The results that several blocks or tiles add to. */
static weft_roles sums_of(const weft_local *local)
{
    return local->backward || !local->only_block ? results_of(local) : 0;
}

static size_t heads_in(const weft_local *local, weft_role role)
{
    return weft_roles_have(WEFT_KEY_ROLES, role) ? local->kv_heads.count : local->heads.count;
}

static size_t tokens_in(const weft_local *local, weft_role role)
{
    return weft_roles_have(WEFT_KEY_ROLES, role) ? local->keys : local->queries.tokens;
}

static size_t scratch_floats(const weft_shape *shape)
{
    return weft_tile_scratch(weft_max(shape->head_size, shape->value_size));
}

static weft_view take_floats(const weft_local *local, weft_role role, weft_arena *arena)
{
    const size_t tokens = tokens_in(local, role), width = weft_role_width(&local->shape, role);
    void *data = weft_arena_take(arena, heads_in(local, role) * tokens * width * sizeof(float));
    return weft_view_by_head(data, WEFT_FLOAT32, tokens, width, width);
}

void weft_local_lay_out(weft_local *local, const weft_view *given, weft_arena *arena)
{
    const weft_shape *shape = &local->shape;

    local->heads = weft_heads_of(shape, 0, 1);
    local->kv_heads = weft_kv_heads_of(shape, local->heads);
    local->scratch =
        weft_arena_take(arena, shape->compute.threads * scratch_floats(shape) * sizeof(float));
    for (weft_role role = WEFT_Q; role < WEFT_DELTA; role++) {
        const bool rounded =
            weft_roles_have(sums_of(local), role) && given[role].dtype != WEFT_FLOAT32;
        local->views[role] = rounded ? take_floats(local, role, arena) : given[role];
    }
    if (local->backward)
        local->views[WEFT_DELTA] = take_floats(local, WEFT_DELTA, arena);
}

void weft_local_find_delta(const weft_local *local, const weft_view *given)
{
    const weft_shape *shape = &local->shape;

    if (!local->backward)
        return;
    weft_view_dot(shape->compute, local->views[WEFT_DELTA], given[WEFT_OUT], given[WEFT_GRAD_OUT],
                  local->heads.count, local->queries.tokens);
    weft_sinks_backward(&shape->scores, given[WEFT_LSE], local->views[WEFT_DELTA], shape->batch,
                        shape->heads, local->queries.tokens);
}

void weft_local_round_results(const weft_local *local, const weft_view *given)
{
    for (weft_role role = WEFT_Q; role < WEFT_DELTA; role++)
        if (weft_roles_have(sums_of(local), role) && given[role].dtype != WEFT_FLOAT32)
            weft_view_copy(local->shape.compute, given[role], local->views[role],
                           heads_in(local, role), tokens_in(local, role));
}

/* A sink joins the softmax once, as the log-sum-exp that the first block is merged into. */
static void begin_lse(const weft_local *local)
{
    const float *sinks = local->shape.scores.sinks;

    for (size_t head = 0; head < local->heads.count; head++)
        weft_view_fill(local->shape.compute, weft_view_after(local->views[WEFT_LSE], head, 0),
                       sinks ? sinks[(local->heads.start + head) % local->shape.heads] : -INFINITY,
                       1, local->queries.tokens);
}

void weft_local_begin(const weft_local *local)
{
    for (weft_role role = WEFT_Q; role < WEFT_DELTA; role++) {
        const size_t heads = heads_in(local, role), tokens = tokens_in(local, role);

        if (weft_roles_have(results_of(local), role))
            weft_view_populate(local->shape.compute, local->views[role], heads, tokens);
        if (!weft_roles_have(sums_of(local), role))
            continue;
        if (role == WEFT_LSE)
            begin_lse(local);
        else
            weft_view_fill(local->shape.compute, local->views[role], 0, heads, tokens);
    }
}

size_t weft_block_elements(const weft_local *local, size_t tokens)
{
    return local->kv_heads.count * tokens * (local->shape.head_size + local->shape.value_size);
}

size_t weft_grad_floats(const weft_local *local, size_t tokens)
{
    return local->kv_heads.count * tokens *
           (weft_padded_size(local->shape.head_size) + weft_padded_size(local->shape.value_size));
}

/* The part of a block, or of its gradients, that holds `role`. */
static weft_view block_view(const weft_local *local, weft_role role, void *block, size_t tokens)
{
    const bool of_grads = role >= WEFT_GRAD_K;
    const weft_dtype dtype = of_grads ? WEFT_FLOAT32 : local->shape.dtype;
    const size_t multiple = of_grads ? WEFT_WIDEST_VECTOR : 1;
    const size_t width = weft_role_width(&local->shape, role);
    const size_t keys_bytes = local->kv_heads.count * tokens *
                              weft_round_up(local->shape.head_size, multiple) *
                              weft_dtype_size(dtype);

    return weft_view_by_head((char *)block +
                                 (weft_roles_have(WEFT_VALUE_ROLES, role) ? keys_bytes : 0),
                             dtype, tokens, width, weft_round_up(width, multiple));
}

/* Copies keys or values into a block, or adds gradients out of one. */
static void move_runs(const weft_local *local, weft_role role, const weft_selection *keys,
                      void *block)
{
    const size_t heads = local->kv_heads.count;

    for (size_t run = 0, row = 0; heads > 0 && run < keys->run_count; run++) {
        const weft_view own = weft_view_after(local->views[role], 0, keys->rows[run]);
        const weft_view packed =
            weft_view_after(block_view(local, role, block, keys->tokens), 0, row);

        if (role >= WEFT_GRAD_K)
            weft_view_add(local->shape.compute, own, packed, heads, keys->runs[run].count);
        else
            weft_view_copy(local->shape.compute, packed, own, heads, keys->runs[run].count);
        row += keys->runs[run].count;
    }
}

void weft_local_pack(const weft_local *local, const weft_selection *keys, void *block)
{
    move_runs(local, WEFT_K, keys, block);
    move_runs(local, WEFT_V, keys, block);
}

/* The kernels need dense rows, and read pairs of 16-bit elements as words. */
static bool kernels_can_read(const weft_view *view)
{
    const uintptr_t offsets =
        (uintptr_t)view->data | (uintptr_t)(view->batch_stride | view->head_stride);

    return view->token_stride == (ptrdiff_t)(view->width * weft_dtype_size(view->dtype)) &&
           offsets % sizeof(float) == 0;
}

void *weft_local_pack_own(const weft_local *local, const weft_selection *keys, void *block)
{
    if (keys->tokens > 0 && keys->tokens == local->keys &&
        kernels_can_read(&local->views[WEFT_K]) && kernels_can_read(&local->views[WEFT_V]))
        return NULL;
    weft_local_pack(local, keys, block);
    return block;
}

void weft_local_add_grads(const weft_local *local, const weft_selection *keys, float *grads)
{
    move_runs(local, WEFT_GRAD_K, keys, grads);
    move_runs(local, WEFT_GRAD_V, keys, grads);
}

typedef struct step {
    const weft_local *local;
    const weft_selection *keys;
    void *block;
    float *grads;
} step;

static weft_rows key_rows(const step *self, weft_role role, size_t kv_head)
{
    void *block = role >= WEFT_GRAD_K ? self->grads : self->block;
    const weft_view view =
        block ? block_view(self->local, role, block, self->keys->tokens) : self->local->views[role];

    return weft_view_rows(&view, kv_head);
}

static weft_head head_of(const step *self, size_t index)
{
    const weft_local *local = self->local;
    const weft_shape *shape = &local->shape;
    const weft_queries *queries = &local->queries;
    const size_t number = local->heads.start + index;
    const size_t kv_head = number / (shape->heads / shape->kv_heads) - local->kv_heads.start;
    const size_t mask_start = number / shape->heads % queries->mask_rows * queries->tokens;
    weft_head head = {
        .size = shape->head_size,
        .value_size = shape->value_size,
        .scale = (float)shape->scale,
        .dtype = shape->dtype,
        .only_block = local->only_block,
        .first_key = queries->first_key + mask_start,
        .end_key = queries->end_key + mask_start,
        .positions = queries->positions,
        .q = weft_view_rows(&local->views[WEFT_Q], index),
        .lse = weft_view_rows(&local->views[WEFT_LSE], index),
        .runs = self->keys->runs,
        .run_count = self->keys->run_count,
        .k = key_rows(self, WEFT_K, kv_head),
        .v = key_rows(self, WEFT_V, kv_head),
    };

    weft_score_options_apply(&shape->scores, number / shape->heads, number % shape->heads, &head);
    if (local->backward) {
        head.grad_out = weft_view_rows(&local->views[WEFT_GRAD_OUT], index);
        head.grad_q = weft_view_rows(&local->views[WEFT_GRAD_Q], index);
        head.delta = weft_view_rows(&local->views[WEFT_DELTA], index);
        head.grad_k = key_rows(self, WEFT_GRAD_K, kv_head);
        head.grad_v = key_rows(self, WEFT_GRAD_V, kv_head);
    } else {
        head.out = weft_view_rows(&local->views[WEFT_OUT], index);
        head.out_dtype = local->views[WEFT_OUT].dtype;
    }
    return head;
}

static float *scratch_of_thread(const weft_local *local)
{
    return local->scratch + weft_thread_index() * scratch_floats(&local->shape);
}

static void run_forward(const step *self)
{
    const weft_local *local = self->local;
    const size_t tiles = local->queries.tile_count;

    /* Late queries first: under a causal mask they take longest. */
#pragma omp parallel for num_threads(local->shape.compute.threads) schedule(dynamic)
    for (size_t task = 0; task < local->heads.count * tiles; task++) {
        const weft_head head = head_of(self, task / tiles);
        local->shape.compute.kernels->attention_forward(
            &head, local->queries.tiles[tiles - 1 - task % tiles], scratch_of_thread(local));
    }
}

/* Query tiles and key tiles are partitioned. Each wave pairs every query partition with another key
 * partition, so no two tasks write one row, and the sums' order depends on the shape alone. */
static void run_backward(const step *self)
{
    const weft_local *local = self->local;
    const size_t group = local->shape.heads / local->shape.kv_heads;
    const size_t parts = weft_max(
        1, weft_min(ENOUGH_TASKS / local->kv_heads.count, self->keys->tokens / MIN_PART_KEYS));

#pragma omp parallel num_threads(local->shape.compute.threads)
    for (size_t wave = 0; wave < parts; wave++) {
#pragma omp for schedule(dynamic)
        for (size_t task = 0; task < local->kv_heads.count * parts; task++) {
            const weft_span users = weft_span_overlap(
                local->heads, (weft_span){(local->kv_heads.start + task / parts) * group, group});
            for (size_t i = 0; i < users.count; i++) {
                const weft_head head = head_of(self, users.start - local->heads.start + i);
                for (size_t tile = task % parts; tile < local->queries.tile_count; tile += parts)
                    local->shape.compute.kernels->attention_backward(
                        &head, local->queries.tiles[tile], (task + wave) % parts, parts,
                        scratch_of_thread(local));
            }
        }
    }
}

void weft_local_attend(const weft_local *local, const weft_selection *keys, void *block,
                       float *grads)
{
    if (local->backward)
        memset(grads, 0, weft_grad_floats(local, keys->tokens) * sizeof(float));
    if (local->heads.count == 0 || local->queries.tokens == 0 ||
        (keys->tokens == 0 && sums_of(local) != 0))
        return;

    const uint64_t span =
        weft_trace_begin(local->backward ? "attention block grads" : "attention block");
    (local->backward ? run_backward : run_forward)(&(step){local, keys, block, grads});
    weft_trace_end(span);
}

/* A pass collapses each run into a map, exchanges the maps for the states that enter the runs, and
 * then computes as one rank alone would. A task is one head of one batch row. */
#include "recurrence/pass.h"

#include "base/threads.h"

#include <string.h>

static size_t heads_per_key(const weft_recurrence_pass *pass)
{
    return (size_t)(pass->args.heads / pass->args.key_heads);
}

static size_t key_floats(const weft_recurrence_pass *pass)
{
    return pass->shard.tokens * pass->exchange.key_size;
}

void weft_recurrence_lay_out(weft_recurrence_pass *pass, weft_arena *arena)
{
    weft_state_exchange *exchange = &pass->exchange;
    const size_t threads = exchange->compute.threads;
    const size_t states = exchange->heads * pass->shard.run_count * weft_state_floats(exchange);

    weft_states_lay_out(exchange, arena);
    pass->scratch_floats = weft_recurrence_scratch_floats(
        exchange->key_size, exchange->value_size, pass->backward ? pass->pieces.longest : 0);
    pass->scratch = weft_arena_take(arena, threads * pass->scratch_floats * sizeof(float));
    if (!pass->backward)
        return;
    pass->grad_states = weft_arena_take(arena, states * sizeof(float));
    if (heads_per_key(pass) > 1)
        pass->shared_grads =
            weft_arena_take(arena, (threads + 1) * 2 * key_floats(pass) * sizeof(float));
}

static weft_rows rows_from(weft_view view, size_t head, size_t token)
{
    if (!view.data)
        return (weft_rows){0};
    view = weft_view_after(view, 0, token);
    return weft_view_rows(&view, head);
}

/* The gradients of q and of k as the two heads of one view. */
static weft_view shared_grads(const weft_recurrence_pass *pass, size_t index)
{
    const size_t size = pass->exchange.key_size;

    return weft_view_by_head(pass->shared_grads + index * 2 * key_floats(pass), WEFT_FLOAT32,
                             pass->shard.tokens, size, size);
}

/* The kernels' arguments for `tokens` of a head, on the calling thread. */
static weft_recurrence_head head_over(const weft_recurrence_pass *pass, size_t head,
                                      weft_span tokens)
{
    const weft_recurrence_args *args = &pass->args;
    const size_t key_head = head / heads_per_key(pass), first = tokens.start;
    const size_t at = head * pass->shard.tokens + first, thread = weft_thread_index();
    const bool has_beta = args->rule == WEFT_GATED_DELTA_RULE;
    weft_recurrence_head result = {
        .tokens = tokens.count,
        .key_size = pass->exchange.key_size,
        .value_size = pass->exchange.value_size,
        .scale = (float)args->scale,
        .dtype = (weft_dtype)args->dtype,
        .grad_qk_dtype = (weft_dtype)args->dtype,
        .q = rows_from(pass->q, key_head, first),
        .k = rows_from(pass->k, key_head, first),
        .v = rows_from(pass->v, head, first),
        .out = rows_from(pass->out, head, first),
        .grad_out = rows_from(pass->grad_out, head, first),
        .grad_q = rows_from(pass->grad_q, key_head, first),
        .grad_k = rows_from(pass->grad_k, key_head, first),
        .grad_v = rows_from(pass->grad_v, head, first),
        .log_decay = args->log_decay + at,
        .beta = has_beta ? args->beta + at : NULL,
        .grad_log_decay = pass->backward ? args->grad_log_decay + at : NULL,
        .grad_beta = pass->backward && has_beta ? args->grad_beta + at : NULL,
        .scratch = pass->scratch + thread * pass->scratch_floats};

    if (pass->shared_grads) {
        result.grad_qk_dtype = WEFT_FLOAT32;
        result.grad_q = rows_from(shared_grads(pass, thread), 0, first);
        result.grad_k = rows_from(shared_grads(pass, thread), 1, first);
    }
    return result;
}

static weft_span pieces_of_head(const weft_recurrence_pass *pass, size_t head)
{
    return weft_pieces_of(&pass->pieces, head / (size_t)pass->args.heads);
}

/* A run from which no state leaves has the map to zero. */
static void find_maps(const weft_recurrence_pass *pass, size_t head)
{
    const size_t floats = weft_map_floats(&pass->exchange), runs = pass->shard.run_count;
    const weft_span pieces = pieces_of_head(pass, head);
    float *maps = pass->exchange.own_maps + head * runs * floats;

    memset(maps, 0, runs * floats * sizeof *maps);
    for (size_t i = 0; i < pieces.count; i++) {
        const weft_piece *piece = &pass->pieces.all[pieces.start + i];
        if (!(pass->backward ? piece->takes_state : piece->passes_state))
            continue;
        const weft_recurrence_head kernel_args = head_over(pass, head, piece->tokens);
        weft_state_map *map = (weft_state_map *)(maps + piece->run * floats);

        pass->exchange.compute.kernels->find_state_map(&kernel_args, pass->backward, map);
        if (!piece->takes_state || !piece->passes_state)
            map->factor = 0;
    }
}

static void clear_rows(weft_rows rows, size_t count, size_t width, weft_dtype dtype)
{
    for (size_t i = 0; i < count; i++)
        memset(weft_row(rows, i), 0, width * weft_dtype_size(dtype));
}

static void clear_padding(const weft_recurrence_pass *pass, size_t head, size_t start, size_t end)
{
    if (start == end)
        return;
    const weft_recurrence_head padding = head_over(pass, head, (weft_span){start, end - start});
    const size_t tokens = padding.tokens;

    clear_rows(pass->backward ? padding.grad_v : padding.out, tokens, padding.value_size,
               padding.dtype);
    if (!pass->backward)
        return;
    clear_rows(padding.grad_q, tokens, padding.key_size, padding.grad_qk_dtype);
    clear_rows(padding.grad_k, tokens, padding.key_size, padding.grad_qk_dtype);
    memset(padding.grad_log_decay, 0, tokens * sizeof(float));
    if (padding.grad_beta)
        memset(padding.grad_beta, 0, tokens * sizeof(float));
}

static void run_head(const weft_recurrence_pass *pass, size_t head)
{
    const weft_kernels *kernels = pass->exchange.compute.kernels;
    const weft_span pieces = pieces_of_head(pass, head);
    size_t done = 0;

    for (size_t i = 0; i < pieces.count; i++) {
        const weft_piece *piece = &pass->pieces.all[pieces.start + i];
        const size_t at =
            (head * pass->shard.run_count + piece->run) * weft_state_floats(&pass->exchange);
        weft_recurrence_head kernel_args = head_over(pass, head, piece->tokens);

        clear_padding(pass, head, done, piece->tokens.start);
        done = piece->tokens.start + piece->tokens.count;
        if (piece->takes_state)
            kernel_args.state = pass->args.states + at;
        if (pass->backward && piece->passes_state)
            kernel_args.grad_state = pass->grad_states + at;
        (pass->backward ? kernels->recurrence_backward : kernels->recurrence_forward)(&kernel_args);
    }
    clear_padding(pass, head, done, pass->shard.tokens);
}

/* Adds this thread's gradients of q and k to the sum, which a key's last head rounds. */
static void add_shared_grads(const weft_recurrence_pass *pass, size_t head)
{
    const weft_compute_context alone = {pass->exchange.compute.kernels, 1};
    const size_t tokens = pass->shard.tokens, count = heads_per_key(pass), key_head = head / count;
    const weft_view sum = shared_grads(pass, pass->exchange.compute.threads);

    (head % count == 0 ? weft_view_copy : weft_view_add)(
        alone, sum, shared_grads(pass, weft_thread_index()), 2, tokens);
    if (head % count + 1 < count)
        return;
    weft_view_copy(alone, weft_view_after(pass->grad_q, key_head, 0), sum, 1, tokens);
    weft_view_copy(alone, weft_view_after(pass->grad_k, key_head, 0), weft_view_after(sum, 1, 0), 1,
                   tokens);
}

static void populate_results(const weft_recurrence_pass *pass)
{
    const weft_compute_context compute = pass->exchange.compute;
    const size_t heads = pass->exchange.heads, tokens = pass->shard.tokens;

    weft_view_populate(compute, pass->backward ? pass->grad_v : pass->out, heads, tokens);
    if (!pass->backward)
        return;
    weft_view_populate(compute, pass->grad_q, heads / heads_per_key(pass), tokens);
    weft_view_populate(compute, pass->grad_k, heads / heads_per_key(pass), tokens);
}

weft_status weft_recurrence_run(const weft_recurrence_pass *pass)
{
    const weft_state_exchange *exchange = &pass->exchange;

#pragma omp parallel for num_threads(exchange->compute.threads) schedule(dynamic)
    for (size_t head = 0; head < exchange->heads; head++)
        find_maps(pass, head);
    WEFT_TRY(weft_states_exchange(exchange, pass->backward,
                                  pass->backward ? pass->grad_states : pass->args.states));
    populate_results(pass);
    /* Heads add to their key's gradients in order, so the bits do not depend on the threads. */
#pragma omp parallel for ordered num_threads(exchange->compute.threads) schedule(dynamic)
    for (size_t head = 0; head < exchange->heads; head++) {
        run_head(pass, head);
        if (pass->shared_grads) {
#pragma omp ordered
            add_shared_grads(pass, head);
        }
    }
    return WEFT_OK;
}

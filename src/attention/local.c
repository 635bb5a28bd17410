#include "attention/local.h"

#include <weft/trace.h>

#include <math.h>
#include <string.h>

#ifdef _OPENMP
#include <omp.h>
#endif

enum {
    /* The backward pass cuts a head into shares until it has this many tasks, */
    ENOUGH_TASKS = 32,
    /* but no further than leaves each this many keys, over which to spread packing a query tile. */
    LEAST_SHARE_KEYS = 1024,
    ADD_FLOATS = 1 << 14,
};

static float *scratch_of_thread(const weft_pass *pass)
{
#ifdef _OPENMP
    return pass->scratch + (size_t)omp_get_thread_num() * weft_tile_scratch(pass->head_size);
#else
    return pass->scratch;
#endif
}

/* `index` counts the heads of all batch rows, which have `heads` each. */
static weft_rows rows_of(const weft_tensor *tensor, size_t index, size_t heads)
{
    const int64_t offset = (int64_t)(index / heads) * tensor->batch_stride +
                           (int64_t)(index % heads) * tensor->head_stride;
    return (weft_rows){(float *)tensor->data + offset, tensor->token_stride};
}

static void copy_rows(const weft_pass *pass, weft_rows to, weft_rows from)
{
    for (size_t token = 0; token < pass->tokens; token++)
        memcpy(weft_row(to, token), weft_row(from, token), pass->head_size * sizeof(float));
}

/* Head `index` of a block of `tokens`, where the values' heads follow the keys'. */
static weft_rows block_rows(const float *block, size_t index, size_t tokens, size_t stride)
{
    return (weft_rows){(float *)block + index * tokens * stride, (ptrdiff_t)stride};
}

void weft_local_pack(const weft_pass *pass, float *block)
{
    const size_t heads = pass->tokens > 0 ? pass->batch * pass->kv_heads : 0;

#pragma omp parallel for num_threads(pass->threads)
    for (size_t i = 0; i < 2 * heads; i++)
        copy_rows(pass, block_rows(block, i, pass->tokens, pass->head_size),
                  rows_of(i < heads ? &pass->args.k : &pass->args.v, i % heads, pass->kv_heads));
}

void weft_local_unpack(const weft_pass *pass, const float *grads)
{
    const size_t heads = pass->tokens > 0 ? pass->batch * pass->kv_heads : 0;

#pragma omp parallel for num_threads(pass->threads)
    for (size_t i = 0; i < 2 * heads; i++)
        copy_rows(
            pass,
            rows_of(i < heads ? &pass->args.grad_k : &pass->args.grad_v, i % heads, pass->kv_heads),
            block_rows(grads, i, pass->tokens, weft_padded_size(pass->head_size)));
}

static float dot(const float *a, const float *b, size_t count)
{
    float sum = 0;

#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

void weft_local_begin(const weft_pass *pass)
{
    const weft_attention_args *args = &pass->args;
    const size_t heads = pass->tokens > 0 ? pass->batch * pass->heads : 0;
    const size_t row_bytes = pass->head_size * sizeof(float);

#pragma omp parallel for num_threads(pass->threads)
    for (size_t head = 0; head < heads; head++) {
        const weft_rows out = rows_of(&args->out, head, pass->heads);
        for (size_t token = 0, at = head * pass->tokens; token < pass->tokens; token++, at++) {
            if (pass->kind == WEFT_CALL_ATTENTION_FORWARD) {
                memset(weft_row(out, token), 0, row_bytes);
                args->lse[at] = -INFINITY;
            } else {
                memset(weft_row(rows_of(&args->grad_q, head, pass->heads), token), 0, row_bytes);
                pass->delta[at] = dot(weft_row(out, token),
                                      weft_row(rows_of(&args->grad_out, head, pass->heads), token),
                                      pass->head_size);
            }
        }
    }
}

static weft_head head_of(const weft_pass *pass, size_t index, int owner, const float *block,
                         float *grads)
{
    const weft_attention_args *args = &pass->args;
    const weft_shard *keys = &pass->plan->shards[owner];
    const size_t k_head = index / (pass->heads / pass->kv_heads),
                 v_head = pass->batch * pass->kv_heads + k_head;
    weft_head head = {
        .size = pass->head_size,
        .scale = (float)args->scale,
        .first_key = pass->plan->first_key,
        .end_key = pass->plan->end_key,
        .q = rows_of(&args->q, index, pass->heads),
        .out = rows_of(&args->out, index, pass->heads),
        .lse = args->lse + index * pass->tokens,
        .runs = keys->runs,
        .run_count = keys->run_count,
        .k = block_rows(block, k_head, keys->tokens, pass->head_size).data,
        .v = block_rows(block, v_head, keys->tokens, pass->head_size).data,
    };

    if (grads) {
        head.grad_out = rows_of(&args->grad_out, index, pass->heads);
        head.grad_q = rows_of(&args->grad_q, index, pass->heads);
        head.delta = pass->delta + index * pass->tokens;
        head.grad_k =
            block_rows(grads, k_head, keys->tokens, weft_padded_size(pass->head_size)).data;
        head.grad_v =
            block_rows(grads, v_head, keys->tokens, weft_padded_size(pass->head_size)).data;
    }
    return head;
}

static weft_span query_tile(const weft_pass *pass, size_t tile)
{
    return weft_span_window((weft_span){0, pass->tokens}, tile * WEFT_TILE_QUERIES,
                            WEFT_TILE_QUERIES);
}

void weft_local_forward(const weft_pass *pass, int owner, const float *block)
{
    const size_t tiles = weft_divide_up(pass->tokens, WEFT_TILE_QUERIES);
    const uint64_t span = weft_trace_begin("attention block");

    /* Late queries first: under a causal mask they take longest. */
#pragma omp parallel for num_threads(pass->threads) schedule(dynamic)
    for (size_t task = 0; task < pass->batch * pass->heads * tiles; task++) {
        const weft_head head = head_of(pass, task / tiles, owner, block, NULL);
        pass->plan->group->kernels->attention_forward(
            &head, query_tile(pass, tiles - 1 - task % tiles), scratch_of_thread(pass));
    }
    weft_trace_end(span);
}

/* Query tiles and key tiles are dealt into shares. In each wave every query share meets another key
 * share, so no two tasks write the same row, and the order of the sums depends on the shape alone.
 */
void weft_local_backward(const weft_pass *pass, int owner, const float *block, float *grads)
{
    const size_t keys = pass->plan->shards[owner].tokens, kv_heads = pass->batch * pass->kv_heads;
    const size_t tiles = weft_divide_up(pass->tokens, WEFT_TILE_QUERIES),
                 group = pass->heads / pass->kv_heads;
    const size_t shares =
        weft_max(1, weft_min(ENOUGH_TASKS / weft_max(kv_heads, 1), keys / LEAST_SHARE_KEYS));
    const uint64_t span = weft_trace_begin("attention block grads");

    memset(grads, 0, weft_grad_floats(pass, keys) * sizeof(float));
#pragma omp parallel num_threads(pass->threads)
    for (size_t wave = 0; wave < shares; wave++) {
#pragma omp for schedule(dynamic)
        for (size_t task = 0; task < (tiles > 0 ? kv_heads * shares : 0); task++) {
            const size_t kv_head = task / shares, share = task % shares;
            for (size_t index = kv_head * group; index < (kv_head + 1) * group; index++) {
                const weft_head head = head_of(pass, index, owner, block, grads);
                for (size_t tile = share; tile < tiles; tile += shares)
                    pass->plan->group->kernels->attention_backward(&head, query_tile(pass, tile),
                                                                   (share + wave) % shares, shares,
                                                                   scratch_of_thread(pass));
            }
        }
    }
    weft_trace_end(span);
}

void weft_local_add(const weft_pass *pass, float *sum, const float *term, size_t floats)
{
#pragma omp parallel for num_threads(pass->threads)
    for (size_t start = 0; start < floats; start += ADD_FLOATS) {
        const void *terms[] = {sum + start, term + start};
        pass->plan->group->kernels->reduce(WEFT_FLOAT32, WEFT_SUM, sum + start, terms, 2,
                                           weft_min(ADD_FLOATS, floats - start));
    }
}

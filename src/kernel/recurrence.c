/* The two passes of a linear recurrence, in the terms of chunk.h. */
#include "kernel/chunk.h"

static void load_state(const weft_chunk *chunk, float *to, const float *dense)
{
    const size_t width = chunk->head->value_size;

    for (size_t row = 0; dense && row < chunk->head->key_size; row++)
        memcpy(to + row * chunk->stride, dense + row * width, width * sizeof *to);
}

void WEFT_PER_ISA(weft_recurrence_forward)(const weft_recurrence_head *head)
{
    const size_t width = head->value_size;
    weft_chunk chunk;

    WEFT_PER_ISA(weft_chunk_begin)(&chunk, head);
    load_state(&chunk, chunk.state, head->state);
    for (size_t index = 0; index * WEFT_CHUNK < head->tokens; index++) {
        WEFT_PER_ISA(weft_chunk_load)(&chunk, index, true);
        const size_t tokens = chunk.tokens.count;

        WEFT_PER_ISA(weft_chunk_read)(&chunk, chunk.y, head->v, width);
        clear_rows(&chunk, chunk.y, tokens, tokens);
        WEFT_PER_ISA(weft_chunk_forward)(&chunk, chunk.state, width);
        WEFT_PER_ISA(weft_chunk_write)(&chunk, head->dtype, head->out,
                                       rows_of(&chunk, chunk.y, tokens).data, width);
    }
    WEFT_PER_ISA(weft_chunk_end)(&chunk);
}

/* What the backward pass keeps of a chunk's forward pass. Both are transposed. */
typedef struct saved_chunk {
    matrix state, residuals;
} saved_chunk;

static saved_chunk saved_at(const weft_chunk *chunk, size_t index)
{
    const size_t rows = weft_round_up(chunk->head->value_size, WEFT_WIDEST_VECTOR);
    const matrix state = rows_of(chunk, chunk->saved, index * (rows + WEFT_CHUNK));

    return (saved_chunk){state, {state.data + rows * chunk->stride, WEFT_CHUNK}};
}

static void save_chunk(weft_chunk *chunk, size_t index)
{
    const weft_recurrence_head *head = chunk->head;
    const saved_chunk saved = saved_at(chunk, index);

    WEFT_PER_ISA(weft_transpose)(saved.state, rows_of(chunk, chunk->state, 0), head->key_size,
                                 head->value_size);
    WEFT_PER_ISA(weft_chunk_load)(chunk, index, false);
    WEFT_PER_ISA(weft_chunk_read)(chunk, chunk->y, head->v, head->value_size);
    WEFT_PER_ISA(weft_chunk_forward)(chunk, chunk->state, head->value_size);
    WEFT_PER_ISA(weft_transpose)(saved.residuals, rows_of(chunk, chunk->y, 0), chunk->tokens.count,
                                 head->value_size);
}

/* The gradients of a chunk's Z and W, and of the logarithms of its decays. */
typedef struct chunk_gradients {
    float *z, *w;
    float from_start[WEFT_CHUNK], to_end[WEFT_CHUNK], whole;
    float decay[WEFT_CHUNK][WEFT_CHUNK];
} chunk_gradients;

static float dot(const float *a, const float *b, size_t width)
{
    vec sums = {0};

    for (size_t i = 0; i < width; i += LANES)
        sums += vec_load(a + i) * vec_load(b + i);
    return vec_sum_lanes(sums);
}

static float dot_rows(matrix a, matrix b, size_t rows, size_t width)
{
    vec sums = {0};

    for (size_t row = 0; row < rows; row++) {
        vec of_row = {0};
        for (size_t i = 0; i < width; i += LANES)
            of_row += vec_load(a.data + row * a.stride + i) * vec_load(b.data + row * b.stride + i);
        sums += of_row;
    }
    return vec_sum_lanes(sums);
}

/* Starts the gradient of W, from that of the state after the chunk. */
static void through_update(const weft_chunk *chunk, saved_chunk saved, chunk_gradients *grads)
{
    const size_t size = chunk->head->key_size, width = chunk->head->value_size;
    const matrix grad_state = rows_of(chunk, chunk->state, 0);

    WEFT_PER_ISA(weft_transpose)(grad_state, rows_of(chunk, chunk->other_state, 0), size, width);
    grads->whole = chunk->whole * dot_rows(grad_state, saved.state, width, size);
    set_product(rows_of(chunk, grads->w, 0), transposed(saved.residuals.data, WEFT_CHUNK),
                grad_state, (product_shape){chunk->tokens.count, size, width});
    for (size_t i = 0, at = 0; i < chunk->tokens.count; i++, at += chunk->stride) {
        grads->to_end[i] = dot(grads->w + at, chunk->decayed_w + at, size);
        scale_row(grads->w + at, grads->w + at, chunk->to_end[i], size);
    }
}

/* Starts the gradient of Z, from its reads of the state before the chunk. */
static void through_state(const weft_chunk *chunk, saved_chunk saved, chunk_gradients *grads)
{
    const size_t size = chunk->head->key_size;
    const weft_span probes = chunk->probes;

    set_product(rows_of(chunk, grads->z, probes.start),
                as_is(chunk->y + probes.start * chunk->stride, chunk->stride), saved.state,
                (product_shape){probes.count, size, chunk->head->value_size});
    for (size_t probe = probes.start; probe < probes.start + probes.count; probe++) {
        const size_t token = token_of(chunk, probe), at = probe * chunk->stride;

        grads->from_start[token] += dot(grads->z + at, chunk->decayed_z + at, size);
        scale_row(grads->z + at, grads->z + at, chunk->from_start[token], size);
    }
}

/* Completes both, from the reads within the chunk. */
static void through_scores(const weft_chunk *chunk, saved_chunk saved, chunk_gradients *grads)
{
    const size_t tokens = chunk->tokens.count, size = chunk->head->key_size;
    const size_t first = chunk->probes.start, count = chunk->probes.count;
    float grad_scores[2 * WEFT_CHUNK][WEFT_CHUNK];

    set_product((matrix){grad_scores[first], WEFT_CHUNK},
                as_is(chunk->y + first * chunk->stride, chunk->stride), saved.residuals,
                (product_shape){count, tokens, chunk->head->value_size});
    for (size_t probe = first; probe < first + count; probe++) {
        const size_t token = token_of(chunk, probe);
        float *row = grad_scores[probe], *of_decay = grads->decay[token];

        for (size_t j = 0; j < tokens; j += LANES) {
            const vec grad = vec_load(row + j);
            vec_store(of_decay + j,
                      vec_load(of_decay + j) + grad * vec_load(chunk->scores[probe] + j));
            vec_store(row + j, grad * vec_load(chunk->decay[token] + j));
        }
        if (probe < tokens) /* a key reads the state before its own update */
            row[token] = 0;
    }
    add_product(rows_of(chunk, grads->z, first), as_is(grad_scores[first], WEFT_CHUNK),
                rows_of(chunk, chunk->w, 0), (product_shape){count, size, tokens});
    add_product(rows_of(chunk, grads->w, 0), transposed(grad_scores[first], WEFT_CHUNK),
                rows_of(chunk, chunk->z, first), (product_shape){tokens, size, count});
}

/* A token's log decay gets the gradient of each decay that spans it. The shorter way, by running
 * sums and their differences, would lose a small gradient among large ones. */
static void write_decay_gradients(const weft_chunk *chunk, const chunk_gradients *grads)
{
    float *to = chunk->head->grad_log_decay + chunk->tokens.start;
    float from_start = grads->whole, from_token[WEFT_CHUNK];

    memcpy(from_token, grads->to_end, sizeof from_token);
    for (size_t token = chunk->tokens.count; token-- > 0;) {
        float sum = from_start += grads->from_start[token];
#pragma omp simd reduction(+ : sum)
        for (size_t j = 0; j < token; j++)
            sum += from_token[j] += grads->decay[token][j];
        to[token] = sum;
    }
}

static void write_gradients(const weft_chunk *chunk, const chunk_gradients *grads)
{
    const weft_recurrence_head *head = chunk->head;
    const size_t size = head->key_size, first = chunk->tokens.start;
    float *of_queries = rows_of(chunk, grads->z, chunk->tokens.count).data;

    for (size_t i = 0, at = 0; i < chunk->tokens.count; i++, at += chunk->stride) {
        scale_row(of_queries + at, of_queries + at, head->scale, size);
        if (!head->beta)
            continue;
        const float beta = head->beta[first + i];
        head->grad_beta[first + i] = -dot(grads->w + at, chunk->z + at, size);
        for (size_t j = at; j < at + size; j += LANES)
            vec_store(grads->w + j, beta * vec_load(grads->w + j) - vec_load(grads->z + j));
    }
    WEFT_PER_ISA(weft_chunk_write)(chunk, head->grad_qk_dtype, head->grad_q, of_queries, size);
    WEFT_PER_ISA(weft_chunk_write)(chunk, head->grad_qk_dtype, head->grad_k, grads->w, size);
    WEFT_PER_ISA(weft_chunk_write)(chunk, head->dtype, head->grad_v, chunk->y, head->value_size);
    write_decay_gradients(chunk, grads);
}

/* `other_state` is the gradient of the state after the chunk, and becomes that before it. */
static void differentiate_chunk(weft_chunk *chunk, size_t index)
{
    const weft_recurrence_head *head = chunk->head;
    const saved_chunk saved = saved_at(chunk, index);
    chunk_gradients grads = {.z = chunk->spare,
                             .w = rows_of(chunk, chunk->spare, (size_t)2 * WEFT_CHUNK).data};

    WEFT_PER_ISA(weft_chunk_load)(chunk, index, true);
    through_update(chunk, saved, &grads);
    WEFT_PER_ISA(weft_chunk_read)(chunk, rows_of(chunk, chunk->y, chunk->tokens.count).data,
                                  head->grad_out, head->value_size);
    WEFT_PER_ISA(weft_chunk_backward)(chunk, chunk->other_state, head->value_size);
    through_state(chunk, saved, &grads);
    through_scores(chunk, saved, &grads);
    write_gradients(chunk, &grads);
}

void WEFT_PER_ISA(weft_recurrence_backward)(const weft_recurrence_head *head)
{
    const size_t chunks = weft_divide_up(head->tokens, WEFT_CHUNK);
    weft_chunk chunk;

    WEFT_PER_ISA(weft_chunk_begin)(&chunk, head);
    load_state(&chunk, chunk.state, head->state);
    load_state(&chunk, chunk.other_state, head->grad_state);
    for (size_t index = 0; index < chunks; index++)
        save_chunk(&chunk, index);
    for (size_t index = chunks; index-- > 0;)
        differentiate_chunk(&chunk, index);
    WEFT_PER_ISA(weft_chunk_end)(&chunk);
}

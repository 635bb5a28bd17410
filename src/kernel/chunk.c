#include "kernel/chunk.h"

#include "simd/shuffle.h"

enum {
    FLUSH_SUBNORMALS = 0x8040, /* the FTZ and DAZ bits of x86's MXCSR */
    SOLVED_VECTORS = 8,        /* independent sums, which hide the latency of each */
};

static float *take_rows(weft_chunk *chunk, size_t rows)
{
    chunk->saved += rows * chunk->stride;
    return chunk->saved - rows * chunk->stride;
}

void WEFT_PER_ISA(weft_chunk_begin)(weft_chunk *chunk, const weft_recurrence_head *head)
{
    const size_t set = WEFT_CHUNK;

    chunk->head = head;
    chunk->tokens = (weft_span){0};
    chunk->stride = weft_recurrence_stride(head->key_size, head->value_size);
    chunk->saved = head->scratch;
    chunk->z = take_rows(chunk, 2 * set);
    chunk->decayed_z = take_rows(chunk, 2 * set);
    chunk->y = take_rows(chunk, 2 * set);
    chunk->w = take_rows(chunk, set);
    chunk->decayed_w = take_rows(chunk, set);
    chunk->transposed = take_rows(chunk, set);
    chunk->spare = take_rows(chunk, 4 * set);
    chunk->state = take_rows(chunk, chunk->stride);
    chunk->other_state = take_rows(chunk, chunk->stride);
    clear_rows(chunk, chunk->state, 0, 2 * chunk->stride);
#if defined(__x86_64__)
    _mm_setcsr((chunk->float_mode = _mm_getcsr()) | FLUSH_SUBNORMALS);
#endif
}

void WEFT_PER_ISA(weft_chunk_end)(const weft_chunk *chunk)
{
#if defined(__x86_64__)
    _mm_setcsr(chunk->float_mode);
#else
    (void)chunk;
#endif
}

/* Fetches row `i` of the next chunk. Rows lie too far apart for the CPU to foresee them. */
static void prefetch_row(const weft_chunk *chunk, weft_rows rows, size_t i, size_t bytes)
{
    const size_t token = chunk->next_start + i;

    for (size_t at = 0; token < chunk->head->tokens && at < bytes; at += WEFT_CACHE_LINE)
        __builtin_prefetch((const char *)weft_row(rows, token) + at, 0, 2);
}

void WEFT_PER_ISA(weft_chunk_read)(const weft_chunk *chunk, float *to, weft_rows from, size_t width)
{
    for (size_t i = 0; i < chunk->tokens.count; i++, to += chunk->stride) {
        vec_store(to + (width - 1) / LANES * LANES, vec_splat(0));
        weft_widen(chunk->head->dtype, to, weft_row(from, chunk->tokens.start + i), width);
        prefetch_row(chunk, from, i, width * weft_element_bytes(chunk->head->dtype));
    }
}

void WEFT_PER_ISA(weft_chunk_write)(const weft_chunk *chunk, weft_dtype dtype, weft_rows to,
                                    const float *from, size_t width)
{
    for (size_t i = 0; i < chunk->tokens.count; i++, from += chunk->stride) {
        weft_narrow(dtype, weft_row(to, chunk->tokens.start + i), from, width);
        prefetch_row(chunk, to, i, width * weft_element_bytes(dtype));
    }
}

void WEFT_PER_ISA(weft_transpose)(matrix to, matrix from, size_t rows, size_t columns)
{
    for (size_t column = 0; column < columns; column += LANES) {
        for (size_t row = 0; row < rows; row += LANES) {
            vec square[LANES];
#pragma GCC unroll 16
            for (size_t i = 0; i < LANES; i++)
                square[i] = vec_load(from.data + (row + i) * from.stride + column);
            vec_transpose(square);
#pragma GCC unroll 16
            for (size_t i = 0; i < LANES; i++)
                vec_store(to.data + (column + i) * to.stride + row, square[i]);
        }
    }
}

/* Decays are products, because differences of summed logarithms would cancel after a strong decay.
 * Those that carry over to other chunks are doubles, because float32 is coarse near 1. */
static void find_decays(weft_chunk *chunk)
{
    const float *log_decay = chunk->head->log_decay + chunk->tokens.start;
    double steps[WEFT_CHUNK], through = 1, after = 1;

    memset(chunk->decay[0], 0, sizeof chunk->decay[0]);
    for (size_t i = 0; i < chunk->tokens.count; i++) {
        through *= steps[i] = exp((double)log_decay[i]);
        chunk->from_start[i] = (float)through;
        if (i > 0)
            scale_row(chunk->decay[i], chunk->decay[i - 1], (float)steps[i], WEFT_CHUNK);
        chunk->decay[i][i] = 1;
    }
    chunk->whole = (float)through;
    for (size_t i = chunk->tokens.count; i-- > 0; after *= steps[i])
        chunk->to_end[i] = (float)after;
}

static void read_keys(weft_chunk *chunk)
{
    const weft_recurrence_head *head = chunk->head;

    WEFT_PER_ISA(weft_chunk_read)(chunk, chunk->w, head->k, head->key_size);
    for (size_t i = 0, at = 0; i < chunk->tokens.count; i++, at += chunk->stride) {
        if (head->beta) {
            scale_row(chunk->z + at, chunk->w + at, -1, head->key_size);
            scale_row(chunk->w + at, chunk->w + at, head->beta[chunk->tokens.start + i],
                      head->key_size);
        }
        scale_row(chunk->decayed_w + at, chunk->w + at, chunk->to_end[i], head->key_size);
    }
}

static void read_queries(weft_chunk *chunk)
{
    const weft_recurrence_head *head = chunk->head;
    float *row = rows_of(chunk, chunk->z, chunk->tokens.count).data;

    WEFT_PER_ISA(weft_chunk_read)(chunk, row, head->q, head->key_size);
    for (size_t i = 0; i < chunk->tokens.count; i++, row += chunk->stride)
        scale_row(row, row, head->scale, head->key_size);
}

static void find_scores(weft_chunk *chunk)
{
    const size_t tokens = chunk->tokens.count, size = chunk->head->key_size;
    const weft_span probes = chunk->probes;
    const matrix keys = {chunk->transposed, WEFT_CHUNK};

    WEFT_PER_ISA(weft_transpose)(keys, rows_of(chunk, chunk->w, 0), tokens, size);
    set_product((matrix){chunk->scores[probes.start], WEFT_CHUNK},
                as_is(chunk->z + probes.start * chunk->stride, chunk->stride), keys,
                (product_shape){probes.count, tokens, size});
    for (size_t probe = probes.start; probe < probes.start + probes.count; probe++) {
        const size_t token = token_of(chunk, probe), at = probe * chunk->stride;
        float *scores = chunk->scores[probe];

        for (size_t j = 0; j < tokens; j += LANES)
            vec_store(scores + j, vec_load(scores + j) * vec_load(chunk->decay[token] + j));
        scale_row(chunk->decayed_z + at, chunk->z + at, chunk->from_start[token], size);
    }
}

void WEFT_PER_ISA(weft_chunk_load)(weft_chunk *chunk, size_t index, bool has_queries)
{
    const weft_recurrence_head *head = chunk->head;

    chunk->next_start =
        (index * WEFT_CHUNK < chunk->tokens.start ? index - 1 : index + 1) * WEFT_CHUNK;
    chunk->tokens = weft_span_window((weft_span){0, head->tokens}, index * WEFT_CHUNK, WEFT_CHUNK);
    const size_t tokens = chunk->tokens.count, first = head->beta ? 0 : tokens;
    chunk->probes = (weft_span){first, (has_queries ? 2 * tokens : tokens) - first};
    find_decays(chunk);
    read_keys(chunk);
    if (has_queries)
        read_queries(chunk);
    if (chunk->probes.count > 0)
        find_scores(chunk);
}

WEFT_INLINE void substitute_columns(const weft_chunk *chunk, bool backward, float *y,
                                    size_t vectors)
{
    const size_t last = chunk->tokens.count - 1;

    for (size_t step = 1; step <= last; step++) {
        const size_t i = backward ? last - step : step;
        vec sums[SOLVED_VECTORS];

#pragma GCC unroll 8
        for (size_t v = 0; v < vectors; v++)
            sums[v] = vec_load(y + i * chunk->stride + v * LANES);
        for (size_t done = 0; done < step; done++) {
            const size_t j = backward ? last - done : done;
            const float score = backward ? chunk->scores[j][i] : chunk->scores[i][j];
#pragma GCC unroll 8
            for (size_t v = 0; v < vectors; v++)
                sums[v] += score * vec_load(y + j * chunk->stride + v * LANES);
        }
#pragma GCC unroll 8
        for (size_t v = 0; v < vectors; v++)
            vec_store(y + i * chunk->stride + v * LANES, sums[v]);
    }
}

/* Solves x = y + scores x for y's first half, in place, or if `backward` with the transpose. */
static void substitute(const weft_chunk *chunk, bool backward, size_t width)
{
    const size_t vectors = weft_divide_up(width, LANES);
    size_t v = 0;

    for (; v + SOLVED_VECTORS <= vectors; v += SOLVED_VECTORS)
        substitute_columns(chunk, backward, chunk->y + v * LANES, SOLVED_VECTORS);
    for (; v + SOLVED_VECTORS / 2 <= vectors; v += SOLVED_VECTORS / 2)
        substitute_columns(chunk, backward, chunk->y + v * LANES, SOLVED_VECTORS / 2);
    for (; v < vectors; v++)
        substitute_columns(chunk, backward, chunk->y + v * LANES, 1);
}

/* state = whole state + keys^T y, over the `rows` of both. */
static void update(const weft_chunk *chunk, float *state, const float *keys, weft_span rows,
                   size_t width)
{
    float decays[WEFT_LONGEST_ROW];
    weft_product product = product_of(rows_of(chunk, state, 0),
                                      transposed(keys + rows.start * chunk->stride, chunk->stride),
                                      rows_of(chunk, chunk->y, rows.start),
                                      (product_shape){chunk->head->key_size, width, rows.count});

    for (size_t i = 0; i < width; i += LANES)
        vec_store(decays + i, vec_splat(chunk->whole));
    product.add = true;
    product.rescale = decays;
    WEFT_PER_ISA(weft_multiply)(&product);
}

static bool has_queries(const weft_chunk *chunk)
{
    return chunk->probes.start + chunk->probes.count > chunk->tokens.count;
}

void WEFT_PER_ISA(weft_chunk_forward)(const weft_chunk *chunk, float *state, size_t width)
{
    const size_t tokens = chunk->tokens.count, first = chunk->probes.start;

    add_product(rows_of(chunk, chunk->y, first),
                as_is(chunk->decayed_z + first * chunk->stride, chunk->stride),
                rows_of(chunk, state, 0),
                (product_shape){chunk->probes.count, width, chunk->head->key_size});
    if (chunk->head->beta)
        substitute(chunk, false, width);
    if (has_queries(chunk))
        add_product(rows_of(chunk, chunk->y, tokens), as_is(chunk->scores[tokens], WEFT_CHUNK),
                    rows_of(chunk, chunk->y, 0), (product_shape){tokens, width, tokens});
    update(chunk, state, chunk->decayed_w, (weft_span){0, tokens}, width);
}

void WEFT_PER_ISA(weft_chunk_backward)(const weft_chunk *chunk, float *grad_state, size_t width)
{
    const size_t tokens = chunk->tokens.count;

    set_product(rows_of(chunk, chunk->y, 0), as_is(chunk->decayed_w, chunk->stride),
                rows_of(chunk, grad_state, 0),
                (product_shape){tokens, width, chunk->head->key_size});
    if (has_queries(chunk))
        add_product(rows_of(chunk, chunk->y, 0), transposed(chunk->scores[tokens], WEFT_CHUNK),
                    rows_of(chunk, chunk->y, tokens), (product_shape){tokens, width, tokens});
    if (chunk->head->beta)
        substitute(chunk, true, width);
    update(chunk, grad_state, chunk->decayed_z, chunk->probes, width);
}

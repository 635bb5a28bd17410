/* Decoding is bound by memory. So keys and values are used where they lie, in their own type, a
 * block at a time, and all rows use a block while it is in the first-level cache. */
#include "kernel/exp2.h"
#include "kernel/gather.h"
#include "simd/shuffle.h"
#include "simd/tanh.h"

#include <float.h>

enum {
    BLOCK_KEYS = 16,
    /* A register block is this many rows, by four keys or by four vectors of a value. */
    MOST_ROWS = BLOCK_VECTORS == 4 ? 4 : 3,
    WIDE = 4,
    WIDE_COLUMNS = WIDE * LANES,
    AHEAD_BYTES = 8192,
};

/* Queries times keys; the same in words of two bfloat16s; weights times values. */
typedef enum product { SCORES, SCORES_OF_PAIRS, OUTPUTS } product;

typedef struct buffers {
    _Alignas(WEFT_CACHE_LINE) float q[WEFT_DECODE_ROWS][WEFT_LONGEST_ROW];
    float scores[WEFT_DECODE_ROWS][WEFT_DECODE_KEYS + LANES];
    float out[WEFT_DECODE_ROWS][WEFT_LONGEST_ROW];
    char padded[sizeof(float) * BLOCK_KEYS * WEFT_LONGEST_ROW];
} buffers;

/* BLOCK_KEYS keys or values, from the tile's key `first` on. */
typedef struct block {
    weft_rows rows;
    size_t first, size; /* a multiple of LANES */
    /* Each load prefetches at `next`, which then advances by `step`. So memory is read in order and
     * at an even pace, in whatever order the products go through a block. */
    uintptr_t next, step;
} block;

/* The address may lie past the cache's end, where a pointer must not. */
WEFT_INLINE void prefetch(uintptr_t address)
{
    __builtin_prefetch((const void *)address);
}

WEFT_INLINE vec load(weft_dtype dtype, block *from, size_t key, size_t column)
{
    prefetch(from->next);
    from->next += from->step;
    return vec_widen(dtype,
                     (char *)weft_row(from->rows, key) + column * (dtype == WEFT_FLOAT32 ? 4 : 2));
}

/* Lane i of each quad of the result is the sum of that quad of x[i]. */
WEFT_INLINE vec sum_in_quads(const vec x[4])
{
    const vec first = VEC_SHUFFLE(x[0], x[1], 0x44) + VEC_SHUFFLE(x[0], x[1], 0xee);
    const vec second = VEC_SHUFFLE(x[2], x[3], 0x44) + VEC_SHUFFLE(x[2], x[3], 0xee);

    return VEC_SHUFFLE(first, second, 0x88) + VEC_SHUFFLE(first, second, 0xdd);
}

/* Quad i of the result is the sum of the quads of x[i]. */
WEFT_INLINE vec sum_quads(vec x[LANES / 4])
{
#pragma GCC unroll 2
    for (size_t count = LANES / 8; count > 0; count /= 2)
#pragma GCC unroll 2
        for (size_t i = 0; i < count; i++) {
            const two_vecs both = vec_unzip_quads(x[2 * i], x[2 * i + 1]);
            x[i] = both.low + both.high;
        }
    return x[0];
}

/* The dot products of `rows` queries with the LANES keys from `key` on. */
WEFT_INLINE void score_keys(weft_dtype dtype, bool pairs, size_t rows, buffers *b, size_t row,
                            block *k, size_t key)
{
    vec quads[MOST_ROWS][LANES / WIDE];

    for (size_t part = 0; part < LANES / WIDE; part++) {
        vec sums[MOST_ROWS][WIDE] = {0};

        for (size_t column = 0; column < k->size; column += LANES) {
#pragma GCC unroll 4
            for (size_t i = 0; i < WIDE; i++) {
                const vec features = load(dtype, k, key + part * WIDE + i, column);
#pragma GCC unroll 4
                for (size_t r = 0; r < rows; r++) {
                    const vec q = vec_load(&b->q[row + r][column]);
                    sums[r][i] = pairs ? vec_add_pair_products(sums[r][i], q, features)
                                       : sums[r][i] + q * features;
                }
            }
        }
#pragma GCC unroll 4
        for (size_t r = 0; r < rows; r++)
            quads[r][part] = sum_in_quads(sums[r]);
    }
#pragma GCC unroll 4
    for (size_t r = 0; r < rows; r++)
        vec_store(&b->scores[row + r][k->first + key], sum_quads(quads[r]));
}

/* Adds the weighted values to `vectors` vectors of `rows` outputs. */
WEFT_INLINE void add_values(weft_dtype dtype, size_t rows, size_t vectors, buffers *b, size_t row,
                            block *v, size_t column)
{
    vec sums[MOST_ROWS][WIDE];

#pragma GCC unroll 16
    for (size_t i = 0; i < rows * vectors; i++)
        sums[i / vectors][i % vectors] =
            vec_load(&b->out[row + i / vectors][column + i % vectors * LANES]);
#pragma GCC unroll 2
    for (size_t key = 0; key < BLOCK_KEYS; key++) {
#pragma GCC unroll 4
        for (size_t i = 0; i < vectors; i++) {
            const vec features = load(dtype, v, key, column + i * LANES);
#pragma GCC unroll 4
            for (size_t r = 0; r < rows; r++)
                sums[r][i] += b->scores[row + r][v->first + key] * features;
        }
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < rows * vectors; i++)
        vec_store(&b->out[row + i / vectors][column + i % vectors * LANES],
                  sums[i / vectors][i % vectors]);
}

WEFT_INLINE void multiply_rows(weft_dtype dtype, product what, size_t rows, buffers *b, size_t row,
                               block *from)
{
    size_t column = 0;

    for (size_t key = 0; what != OUTPUTS && key < BLOCK_KEYS; key += LANES)
        score_keys(dtype, what == SCORES_OF_PAIRS, rows, b, row, from, key);
    for (; what == OUTPUTS && column + WIDE_COLUMNS <= from->size; column += WIDE_COLUMNS)
        add_values(dtype, rows, WIDE, b, row, from, column);
    for (; what == OUTPUTS && column < from->size; column += LANES)
        add_values(dtype, rows, 1, b, row, from, column);
}

WEFT_INLINE void multiply_block(weft_dtype dtype, product what, size_t rows, buffers *b, block from)
{
    size_t row = 0;

    for (; row + MOST_ROWS <= rows; row += MOST_ROWS)
        multiply_rows(dtype, what, MOST_ROWS, b, row, &from);
    if (rows - row == 1)
        multiply_rows(dtype, what, 1, b, row, &from);
    else if (rows - row == 2)
        multiply_rows(dtype, what, 2, b, row, &from);
    else if (MOST_ROWS > 3 && rows - row == 3)
        multiply_rows(dtype, what, 3, b, row, &from);
}

/* For rows that are not back to back. */
static void prefetch_next_block(weft_rows rows, size_t row_bytes)
{
    for (size_t key = 0; key < BLOCK_KEYS; key++)
        for (size_t at = 0; at < row_bytes; at += WEFT_CACHE_LINE)
            prefetch((uintptr_t)rows.data + (BLOCK_KEYS + key) * (uintptr_t)rows.stride + at);
}

/* Copies `count` rows, and pads them with zeros to a block of whole vectors. */
static weft_rows pad(buffers *b, weft_rows rows, size_t count, size_t row_bytes)
{
    const size_t stride = weft_round_up(row_bytes, sizeof(vec));

    memset(b->padded, 0, BLOCK_KEYS * stride);
    for (size_t key = 0; key < count; key++)
        memcpy(b->padded + key * stride, weft_row(rows, key), row_bytes);
    return (weft_rows){b->padded, (ptrdiff_t)stride};
}

static void multiply(const weft_decode_tile *tile, product what, buffers *b)
{
    const weft_rows rows = what == OUTPUTS ? tile->v : tile->k;
    const size_t width = what == SCORES_OF_PAIRS ? sizeof(float) : weft_dtype_size(tile->dtype);
    const size_t row_bytes =
        (what == OUTPUTS ? tile->value_size : tile->size) * weft_dtype_size(tile->dtype);
    const size_t size = weft_round_up(row_bytes / width, LANES);
    const size_t step = weft_divide_up(LANES * width, 1 + (tile->row_count - 1) / MOST_ROWS);
    const bool is_dense = rows.stride == (ptrdiff_t)row_bytes;

    for (size_t first = 0; first < tile->key_count; first += BLOCK_KEYS) {
        const size_t count = weft_min(tile->key_count - first, BLOCK_KEYS);
        char *data = weft_row(rows, first);
        block from = {
            {data, rows.stride}, first, size, (uintptr_t)data + AHEAD_BYTES, is_dense ? step : 0};

        if (!is_dense)
            prefetch_next_block(from.rows, row_bytes);
        if (count < BLOCK_KEYS || size * width != row_bytes)
            from.rows = pad(b, from.rows, count, row_bytes);
        if (HAS_PAIRS && what == SCORES_OF_PAIRS)
            multiply_block(WEFT_FLOAT32, SCORES_OF_PAIRS, tile->row_count, b, from);
        else if (what == SCORES)
            WITH_CONSTANT_TYPE(multiply_block, tile->dtype, SCORES, tile->row_count, b, from);
        else
            WITH_CONSTANT_TYPE(multiply_block, tile->dtype, OUTPUTS, tile->row_count, b, from);
    }
}

/* Applies a soft cap, ALiBi and the mask, and returns the factor that the scores still lack. */
static float adjust_scores(const weft_decode_tile *tile, const weft_decode_row *row, float *scores,
                           size_t count)
{
    const size_t end = row->keys.start + row->keys.count;

    if (tile->softcap == 0 && row->alibi_slope == 0 && row->keys.count == count)
        return tile->scale;
    for (size_t key = 0; key < count; key += LANES) {
        const vec score = vec_load(scores + key) * tile->scale;
        vec_store(scores + key,
                  tile->softcap > 0 ? vec_tanh(score / tile->softcap) * tile->softcap : score);
    }
    if (row->alibi_slope != 0)
        for (size_t key = row->keys.start; key < end; key++)
            scores[key] -= row->alibi_slope * (float)(row->position - tile->positions[key]);
    for (size_t key = 0; key < row->keys.start; key++)
        scores[key] = -INFINITY;
    for (size_t key = end; key < count; key++)
        scores[key] = -INFINITY;
    return 1;
}

/* Turns a row's dot products into weights, in place. It prefetches from `*next` on meanwhile. */
static void weigh(const weft_decode_tile *tile, const weft_decode_row *row, float *scores,
                  uintptr_t *next)
{
    const size_t count = weft_round_up(tile->key_count, BLOCK_KEYS);
    const float scale = adjust_scores(tile, row, scores, count);
    /* A base of minus infinity would make NaN of the hidden keys. */
    vec tops = vec_splat(-FLT_MAX), sums = {0};
    float base = -FLT_MAX;

    for (size_t key = 0; key < count; key += LANES) {
        const vec score = vec_load(scores + key) * scale;
        vec_store(scores + key, score);
        tops = vec_max(tops, score);
    }
    for (size_t lane = 0; lane < LANES; lane++)
        base = tops[lane] > base ? tops[lane] : base;
    for (size_t key = 0; key < count; key += LANES, *next += sizeof(vec)) {
        const vec weights = vec_exp(vec_load(scores + key) - base);
        vec_store(scores + key, weights);
        sums += weights;
        prefetch(*next);
    }
    row->result->base = base;
    row->result->sum = vec_sum_lanes(sums);
}

void WEFT_PER_ISA(weft_decode)(const weft_decode_tile *tile)
{
    const bool pairs = HAS_PAIRS && tile->dtype == WEFT_BFLOAT16 &&
                       tile->size * sizeof(uint16_t) % sizeof(vec) == 0;
    uintptr_t next = (uintptr_t)tile->v.data + AHEAD_BYTES;
    buffers b;

    for (size_t row = 0; row < tile->row_count; row++) {
        memset(b.q[row], 0, weft_round_up(tile->size, LANES) * sizeof(float));
        memset(b.out[row], 0, weft_round_up(tile->value_size, LANES) * sizeof(float));
        if (pairs)
            memcpy(b.q[row], tile->rows[row].q, tile->size * sizeof(uint16_t));
        else
            weft_widen(tile->dtype, b.q[row], tile->rows[row].q, tile->size);
    }
    multiply(tile, pairs ? SCORES_OF_PAIRS : SCORES, &b);
    for (size_t row = 0; row < tile->row_count; row++)
        weigh(tile, &tile->rows[row], b.scores[row], &next);
    multiply(tile, OUTPUTS, &b);
    for (size_t row = 0; row < tile->row_count; row++)
        memcpy(tile->rows[row].result->out, b.out[row], tile->value_size * sizeof(float));
}

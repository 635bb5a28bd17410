/* Decoding is bound by memory. So keys and values are used where they lie, in their own type, a
 * block at a time, and all rows use a block while it is in the first-level cache. */
#include "kernel/exp2.h"
#include "kernel/gather.h"
#include "kernel/shuffle.h"
#include "kernel/tanh.h"

#include <float.h>

enum {
    BLOCK_KEYS = 16,
    /* A register block is this many rows, by four keys or by four vectors of a value. */
    MOST_ROWS = BLOCK_VECTORS == 4 ? 4 : 3,
    WIDE = 4,
    AHEAD_BYTES = 4096,
};

typedef struct buffers {
    _Alignas(WEFT_CACHE_LINE) float q[WEFT_DECODE_ROWS][WEFT_LONGEST_ROW];
    float scores[WEFT_DECODE_ROWS][WEFT_DECODE_KEYS + LANES];
    float out[WEFT_DECODE_ROWS][WEFT_LONGEST_ROW];
    float padded[BLOCK_KEYS][WEFT_LONGEST_ROW];
} buffers;

/* BLOCK_KEYS keys or values, from the tile's key `first` on. */
typedef struct block {
    weft_rows rows;
    size_t first, size; /* a multiple of LANES */
    ptrdiff_t ahead;    /* what to prefetch, in bytes from what is read */
} block;

WEFT_INLINE vec load(weft_dtype dtype, const block *from, size_t key, size_t column)
{
    const char *at = (char *)weft_row(from->rows, key) + column * (dtype == WEFT_FLOAT32 ? 4 : 2);

    __builtin_prefetch((const void *)((uintptr_t)at + (uintptr_t)from->ahead), 0, 3);
    return vec_widen(dtype, at);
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
WEFT_INLINE void score_keys(weft_dtype dtype, size_t rows, buffers *b, size_t row, const block *k,
                            size_t key)
{
    vec quads[MOST_ROWS][LANES / WIDE];

    for (size_t part = 0; part < LANES / WIDE; part++) {
        vec sums[MOST_ROWS][WIDE] = {0};

        for (size_t column = 0; column < k->size; column += LANES) {
#pragma GCC unroll 4
            for (size_t i = 0; i < WIDE; i++) {
                const vec features = load(dtype, k, key + part * WIDE + i, column);
#pragma GCC unroll 4
                for (size_t r = 0; r < rows; r++)
                    sums[r][i] += vec_load(&b->q[row + r][column]) * features;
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
                            const block *v, size_t column)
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

WEFT_INLINE void multiply_rows(weft_dtype dtype, size_t rows, buffers *b, size_t row,
                               const block *from, bool is_values)
{
    size_t column = 0;

    for (size_t key = 0; !is_values && key < BLOCK_KEYS; key += LANES)
        score_keys(dtype, rows, b, row, from, key);
    for (; is_values && column + WIDE * LANES <= from->size; column += WIDE * LANES)
        add_values(dtype, rows, WIDE, b, row, from, column);
    for (; is_values && column < from->size; column += LANES)
        add_values(dtype, rows, 1, b, row, from, column);
}

WEFT_INLINE void multiply_typed(weft_dtype dtype, size_t rows, buffers *b, const block *from,
                                bool is_values)
{
    size_t row = 0;

    for (; row + MOST_ROWS <= rows; row += MOST_ROWS)
        multiply_rows(dtype, MOST_ROWS, b, row, from, is_values);
    if (rows - row == 1)
        multiply_rows(dtype, 1, b, row, from, is_values);
    else if (rows - row == 2)
        multiply_rows(dtype, 2, b, row, from, is_values);
    else if (MOST_ROWS > 3 && rows - row == 3)
        multiply_rows(dtype, 3, b, row, from, is_values);
}

static void widen_padded(weft_dtype dtype, float *to, const void *from, size_t count, size_t padded)
{
    if (count > 0)
        weft_widen(dtype, to, from, count);
    memset(to + count, 0, (padded - count) * sizeof *to);
}

/* Queries times keys, or weights times values. A block that lacks keys, or whose rows are no whole
 * vectors, is copied and padded with zeros. */
static void multiply(const weft_decode_tile *tile, buffers *b, bool is_values)
{
    const weft_rows rows = is_values ? tile->v : tile->k;
    const size_t size = is_values ? tile->value_size : tile->size;
    const size_t keys_ahead = weft_divide_up(AHEAD_BYTES, size * weft_dtype_size(tile->dtype));

    for (size_t first = 0; first < tile->key_count; first += BLOCK_KEYS) {
        block from = {{weft_row(rows, first), rows.stride},
                      first,
                      weft_round_up(size, LANES),
                      (ptrdiff_t)weft_max(keys_ahead, BLOCK_KEYS) * rows.stride};
        weft_dtype dtype = tile->dtype;

        if (from.size != size || first + BLOCK_KEYS > tile->key_count) {
            for (size_t i = 0, key = first; i < BLOCK_KEYS; i++, key++) {
                const bool exists = key < tile->key_count;
                widen_padded(dtype, b->padded[i], exists ? weft_row(rows, key) : NULL,
                             exists ? size : 0, from.size);
            }
            from = (block){{(char *)b->padded, sizeof *b->padded}, first, from.size};
            dtype = WEFT_FLOAT32;
        }
        WITH_CONSTANT_TYPE(multiply_typed, dtype, tile->row_count, b, &from, is_values);
    }
}

/* Turns a row's dot products into weights, in place. */
static void weigh(const weft_decode_tile *tile, const weft_decode_row *row, float *scores)
{
    const size_t count = weft_round_up(tile->key_count, BLOCK_KEYS);
    const size_t end = row->keys.start + row->keys.count;
    /* A base of minus infinity would make NaN of the hidden keys. */
    vec tops = vec_splat(-FLT_MAX), sums = {0};
    float base = -FLT_MAX;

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

    for (size_t key = 0; key < count; key += LANES)
        tops = vec_max(tops, vec_load(scores + key));
    for (size_t lane = 0; lane < LANES; lane++)
        base = tops[lane] > base ? tops[lane] : base;
    for (size_t key = 0; key < count; key += LANES) {
        const vec weights = vec_exp(vec_load(scores + key) - base);
        vec_store(scores + key, weights);
        sums += weights;
    }
    row->result->base = base;
    row->result->sum = vec_sum_lanes(sums);
}

void WEFT_PER_ISA(weft_decode)(const weft_decode_tile *tile)
{
    buffers b;

    for (size_t row = 0; row < tile->row_count; row++) {
        widen_padded(tile->dtype, b.q[row], tile->rows[row].q, tile->size,
                     weft_round_up(tile->size, LANES));
        memset(b.out[row], 0, weft_round_up(tile->value_size, LANES) * sizeof(float));
    }
    multiply(tile, &b, false);
    for (size_t row = 0; row < tile->row_count; row++)
        weigh(tile, &tile->rows[row], b.scores[row]);
    multiply(tile, &b, true);
    for (size_t row = 0; row < tile->row_count; row++)
        memcpy(tile->rows[row].result->out, b.out[row], tile->value_size * sizeof(float));
}

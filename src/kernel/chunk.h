/* A chunk of a linear recurrence, as matrix products.
 *
 * Token j adds w_j r_j^T to the state, with the weighted key w = beta k and the residual
 * r = v - S^T k. The output and the residual are both reads of the state, by scale q and by -k. So
 * these are stacked as the probes Z = [-K; scale Q], with the results Y = [R; O]:
 *
 *     Y = [V; 0] + (from_start Z) S + scores R,  where scores = decay * (Z W^T)
 *     S' = whole S + (to_end W)^T R
 *
 * The keys' scores are strictly triangular, so R follows by substitution. The state-space scan has
 * no probes for its keys, and R = V. */
#ifndef WEFT_KERNEL_CHUNK_H
#define WEFT_KERNEL_CHUNK_H

#include "kernel/product.h"
#include "simd/convert.h"

/* Matrices have rows of `stride` floats, padded with zeros to whole vectors. Those with a column
 * for each token have rows of WEFT_CHUNK. */
typedef struct weft_chunk {
    const weft_recurrence_head *head;
    size_t stride;
    weft_span tokens;
    size_t next_start; /* of the chunk that is likely to follow */
    weft_span probes;  /* the rows of Z in use; the queries' start at `tokens.count` */

    /* The decay from before the chunk through a token, from after a token, and over all. */
    float from_start[WEFT_CHUNK], to_end[WEFT_CHUNK], whole;
    float decay[WEFT_CHUNK][WEFT_CHUNK]; /* [i][j]: from after j through i; 0 if j > i */
    float scores[2 * WEFT_CHUNK][WEFT_CHUNK];

    float *z, *decayed_z, *y;   /* two sets of rows each */
    float *w, *decayed_w;       /* decayed by to_end */
    float *transposed;          /* of one set of rows */
    float *spare;               /* four more sets */
    float *state, *other_state; /* start as zeros */
    float *saved;               /* the rest of the scratch */
    unsigned float_mode;        /* of the caller */
} weft_chunk;

/* These bracket a kernel. Between them subnormals are zeros, since a decaying state would linger
 * among them, and slow the products. */
void WEFT_PER_ISA(weft_chunk_begin)(weft_chunk *chunk, const weft_recurrence_head *head);
void WEFT_PER_ISA(weft_chunk_end)(const weft_chunk *chunk);

/* Prepares all that does not depend on the state, for chunk `index` of the head's tokens. */
void WEFT_PER_ISA(weft_chunk_load)(weft_chunk *chunk, size_t index, bool has_queries);

/* Turns y from [V; 0] into [R; O], and `state` into the next chunk's. Both have `width` columns. */
void WEFT_PER_ISA(weft_chunk_forward)(const weft_chunk *chunk, float *state, size_t width);

/* The transpose of that. Takes O's gradient in y's second half, and puts V's into the first. */
void WEFT_PER_ISA(weft_chunk_backward)(const weft_chunk *chunk, float *grad_state, size_t width);

/* Between the chunk's tokens of a tensor and a set of rows. */
void WEFT_PER_ISA(weft_chunk_read)(const weft_chunk *chunk, float *to, weft_rows from,
                                   size_t width);
void WEFT_PER_ISA(weft_chunk_write)(const weft_chunk *chunk, weft_dtype dtype, weft_rows to,
                                    const float *from, size_t width);

/* Rounds `rows` and `columns` up to whole vectors. */
void WEFT_PER_ISA(weft_transpose)(matrix to, matrix from, size_t rows, size_t columns);

/* The left operand of a product, which may have any strides. */
typedef struct left_operand {
    const float *data;
    size_t row_stride, depth_stride;
} left_operand;

WEFT_INLINE left_operand as_is(const float *data, size_t stride)
{
    return (left_operand){data, stride, 1};
}

WEFT_INLINE left_operand transposed(const float *data, size_t stride)
{
    return (left_operand){data, 1, stride};
}

typedef struct product_shape {
    size_t rows, columns, depth;
} product_shape;

WEFT_INLINE weft_product product_of(matrix c, left_operand a, matrix b, product_shape shape)
{
    return (weft_product){.rows = shape.rows,
                          .columns = weft_round_up(shape.columns, LANES),
                          .depth = shape.depth,
                          .a = a.data,
                          .a_row_stride = a.row_stride,
                          .a_depth_stride = a.depth_stride,
                          .b = b.data,
                          .b_stride = b.stride,
                          .c = c.data,
                          .c_stride = c.stride};
}

/* c = a b */
WEFT_INLINE void set_product(matrix c, left_operand a, matrix b, product_shape shape)
{
    const weft_product product = product_of(c, a, b, shape);
    WEFT_PER_ISA(weft_multiply)(&product);
}

/* c += a b */
WEFT_INLINE void add_product(matrix c, left_operand a, matrix b, product_shape shape)
{
    weft_product product = product_of(c, a, b, shape);

    product.add = true;
    WEFT_PER_ISA(weft_multiply)(&product);
}

WEFT_INLINE matrix rows_of(const weft_chunk *chunk, float *data, size_t first)
{
    return (matrix){data + first * chunk->stride, chunk->stride};
}

/* `to` may be `from`. */
WEFT_INLINE void scale_row(float *to, const float *from, float factor, size_t width)
{
    for (size_t i = 0; i < width; i += LANES)
        vec_store(to + i, vec_load(from + i) * factor);
}

WEFT_INLINE void clear_rows(const weft_chunk *chunk, float *data, size_t first, size_t count)
{
    memset(data + first * chunk->stride, 0, count * chunk->stride * sizeof *data);
}

/* The token of a row of Z. */
WEFT_INLINE size_t token_of(const weft_chunk *chunk, size_t probe)
{
    return probe < chunk->tokens.count ? probe : probe - chunk->tokens.count;
}

#endif

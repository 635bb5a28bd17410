#include "kernel/gather.h"
#include "simd/shuffle.h"

/* The side of the squares that are transposed in registers. */
enum { SQUARE = 4 };

WEFT_INLINE void gather_rows(weft_dtype dtype, float *to, size_t stride, weft_matrix from,
                             size_t rows, size_t columns)
{
    const size_t width = weft_element_bytes(dtype);

    for (size_t row = 0; row < rows; row++, to += stride) {
        const char *elements = weft_matrix_from(from, dtype, row, 0).data;
        size_t column = 0;

        for (; column + LANES <= columns; column += LANES)
            vec_store(to + column, vec_widen(dtype, elements + column * width));
        for (; column < columns; column++)
            to[column] = read_one(dtype, elements + column * width);
    }
}

WEFT_INLINE void gather_singly(weft_dtype dtype, float *to, size_t stride, weft_matrix from,
                               weft_span rows, weft_span columns)
{
    for (size_t column = columns.start; column < columns.start + columns.count; column++)
        for (size_t row = rows.start; row < rows.start + rows.count; row++)
            to[row * stride + column] =
                read_one(dtype, weft_matrix_from(from, dtype, row, column).data);
}

/* Transposes SQUARE dense columns of LANES rows. */
WEFT_INLINE void transpose(weft_dtype dtype, float *to, size_t stride, weft_matrix from)
{
    vec x[SQUARE];

    for (size_t i = 0; i < SQUARE; i++)
        x[i] = vec_widen(dtype, weft_matrix_from(from, dtype, 0, i).data);
    vec_transpose_in_quads(x);
#pragma GCC unroll 16
    for (size_t row = 0; row < LANES; row++)
        memcpy(to + row * stride, (const quad *)&x[row % SQUARE] + row / SQUARE, sizeof(quad));
}

WEFT_INLINE void gather_columns(weft_dtype dtype, float *to, size_t stride, weft_matrix from,
                                size_t rows, size_t columns)
{
    const size_t whole_rows = rows / LANES * LANES, whole_columns = columns / SQUARE * SQUARE;

    for (size_t column = 0; column < whole_columns; column += SQUARE)
        for (size_t row = 0; row < whole_rows; row += LANES)
            transpose(dtype, to + row * stride + column, stride,
                      weft_matrix_from(from, dtype, row, column));
    gather_singly(dtype, to, stride, from, (weft_span){whole_rows, rows - whole_rows},
                  (weft_span){0, whole_columns});
    gather_singly(dtype, to, stride, from, (weft_span){0, rows},
                  (weft_span){whole_columns, columns - whole_columns});
}

WEFT_INLINE void gather(weft_dtype dtype, float *to, size_t stride, weft_matrix from, size_t rows,
                        size_t columns)
{
    if (from.column_stride == 1)
        gather_rows(dtype, to, stride, from, rows, columns);
    else if (from.row_stride == 1)
        gather_columns(dtype, to, stride, from, rows, columns);
    else
        gather_singly(dtype, to, stride, from, (weft_span){0, rows}, (weft_span){0, columns});
}

void WEFT_PER_ISA(weft_gather_floats)(weft_dtype dtype, float *to, size_t stride, weft_matrix from,
                                      size_t rows, size_t columns)
{
    WITH_CONSTANT_TYPE(gather, dtype, to, stride, from, rows, columns);
}

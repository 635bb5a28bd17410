/* Copies parts of x and w, of any strides, to the words that a product multiplies. */
#include "kernel/matmul_steps.h"
#include "simd/shuffle.h"

/* Copying a few rows at once writes consecutive cache lines of each panel. */
enum { COPY_ROWS = 4 };

/* Word `word` of a column of `from`, whose rows are `depth` steps. */
WEFT_INLINE void copy_word(weft_dtype dtype, float *to, weft_matrix from, size_t depth, size_t word,
                           size_t column)
{
    if (takes_pairs(dtype)) {
        uint16_t pair[2] = {0};

        for (size_t i = 0; i < 2 && 2 * word + i < depth; i++)
            pair[i] = *(const uint16_t *)weft_matrix_from(from, dtype, 2 * word + i, column).data;
        memcpy(to, pair, sizeof pair);
    } else {
        *to = read_one(dtype, weft_matrix_from(from, dtype, word, column).data);
    }
}

/* The rows of a part of w are too short for the hardware prefetcher, hence our own. */
WEFT_INLINE void copy_dense_rows(weft_dtype dtype, const weft_gemm_args *gemm, const char *w,
                                 size_t words, size_t panels, float *to, size_t stride)
{
    const ptrdiff_t row_bytes = gemm->w.row_stride * (ptrdiff_t)weft_element_bytes(dtype);
    const ptrdiff_t word_stride = row_bytes * (ptrdiff_t)depth_per_word(dtype);
    const size_t from_stride = panel_bytes(gemm);

    for (size_t first = 0; first < words; first += COPY_ROWS) {
        for (size_t panel = 0; panel < panels; panel++) {
            for (size_t k = first; k < weft_min(first + COPY_ROWS, words); k++) {
                const char *from = w + (ptrdiff_t)k * word_stride + panel * from_stride;

                for (ptrdiff_t row = 0; row < (ptrdiff_t)depth_per_word(dtype); row++)
                    __builtin_prefetch(from + COPY_ROWS * word_stride + row * row_bytes, 0, 2);
                for (size_t i = 0; i < WEFT_PANEL_COLUMNS; i += LANES)
                    vec_store(to + panel * stride + k * WEFT_PANEL_COLUMNS + i,
                              load_across_columns(dtype, from + i * weft_element_bytes(dtype),
                                                  row_bytes));
            }
        }
    }
}

/* Transposes `words` words of LANES dense columns, at least LANES, into a panel. The last two
 * squares may overlap. */
WEFT_INLINE void copy_dense_columns(weft_dtype dtype, weft_matrix from, size_t words, float *to)
{
    const ptrdiff_t column_bytes = from.column_stride * (ptrdiff_t)weft_element_bytes(dtype);

    for (size_t next = 0; next < words; next += LANES) {
        const size_t k = weft_min(next, words - LANES);
        const char *column = (const char *)from.data + k * bytes_per_word(dtype);
        vec square[LANES];

#pragma GCC unroll 16
        for (size_t i = 0; i < LANES; i++, column += column_bytes)
            square[i] = load_along_depth(dtype, column);
        vec_transpose(square);
#pragma GCC unroll 16
        for (size_t i = 0; i < LANES; i++)
            vec_store(to + (k + i) * WEFT_PANEL_COLUMNS, square[i]);
    }
}

WEFT_INLINE void copy_panels(weft_dtype dtype, const weft_gemm_args *gemm, weft_span depth,
                             weft_span columns, float *to, size_t stride)
{
    const size_t words = words_in(dtype, depth.count), panels = columns.count / WEFT_PANEL_COLUMNS;
    const size_t whole_words = depth.count / depth_per_word(dtype);
    size_t copied = 0; /* words of each whole panel */

    if (has_dense_rows(gemm)) {
        copied = whole_words;
        copy_dense_rows(dtype, gemm, weft_weight_from(gemm, depth.start, columns.start).data,
                        copied, panels, to, stride);
    } else if (gemm->w.row_stride == 1 && whole_words >= LANES) {
        copied = whole_words;
        for (size_t i = 0; i < panels * WEFT_PANEL_COLUMNS; i += LANES)
            copy_dense_columns(dtype, weft_weight_from(gemm, depth.start, columns.start + i),
                               copied, to + panel_offset(i, stride));
    }
    for (size_t column = 0; column < columns.count; column += WEFT_PANEL_COLUMNS, to += stride) {
        const weft_matrix w = weft_weight_from(gemm, depth.start, columns.start + column);
        const size_t count = weft_min(WEFT_PANEL_COLUMNS, columns.count - column);

        for (size_t k = count == WEFT_PANEL_COLUMNS ? copied : 0; k < words; k++) {
            memset(to + k * WEFT_PANEL_COLUMNS, 0, WEFT_PANEL_COLUMNS * sizeof *to);
            for (size_t i = 0; i < count; i++)
                copy_word(dtype, to + k * WEFT_PANEL_COLUMNS + i, w, depth.count, k, i);
        }
    }
}

void WEFT_PER_ISA(weft_copy_panels)(const weft_gemm_args *gemm, weft_span depth, weft_span columns,
                                    float *to, size_t stride)
{
    WITH_CONSTANT_TYPE(copy_panels, gemm->dtype, gemm, depth, columns, to, stride);
}

/* x with dense columns is the left operand of a weight's gradient. */
static void copy_rows_of_pairs(weft_matrix x, size_t rows, size_t depth, float *to, size_t stride)
{
    const weft_matrix transposed = {x.data, x.column_stride, x.row_stride};
    const ptrdiff_t step_bytes = x.column_stride * (ptrdiff_t)sizeof(uint16_t);
    size_t whole_rows = 0, whole_words = 0;

    if (x.column_stride == 1) {
        whole_rows = rows, whole_words = depth / 2;
        for (size_t row = 0; row < rows; row++)
            memcpy(to + row * stride, weft_matrix_from(x, WEFT_BFLOAT16, row, 0).data,
                   whole_words * sizeof *to);
    } else if (x.row_stride == 1) {
        whole_rows = rows / LANES * LANES, whole_words = depth / 2 / LANES * LANES;
        for (size_t k = 0; k < whole_words; k += LANES) {
            for (size_t row = 0; row < whole_rows; row += LANES) {
                vec square[LANES];

                for (size_t i = 0; i < LANES; i++)
                    square[i] = load_across_columns(
                        WEFT_BFLOAT16, weft_matrix_from(x, WEFT_BFLOAT16, row, 2 * (k + i)).data,
                        step_bytes);
                vec_transpose(square);
                for (size_t i = 0; i < LANES; i++)
                    vec_store(to + (row + i) * stride + k, square[i]);
            }
        }
    }
    for (size_t row = 0; row < rows; row++)
        for (size_t k = row < whole_rows ? whole_words : 0; k < weft_divide_up(depth, 2); k++)
            copy_word(WEFT_BFLOAT16, to + row * stride + k, transposed, depth, k, row);
}

slab WEFT_PER_ISA(weft_read_slab)(const weft_gemm_args *gemm, weft_span rows, weft_span depth,
                                  float *spare)
{
    const weft_matrix x = weft_matrix_from(gemm->x, gemm->dtype, rows.start, depth.start);
    const size_t per_word = depth_per_word(gemm->dtype);

    if (bytes_per_word(gemm->dtype) == sizeof(float) && x.column_stride == 1 && x.row_stride >= 0 &&
        (size_t)x.row_stride % per_word == 0 && depth.count % per_word == 0 &&
        (uintptr_t)x.data % sizeof(float) == 0)
        return (slab){x.data, (size_t)x.row_stride / per_word};
    if (takes_pairs(gemm->dtype))
        copy_rows_of_pairs(x, rows.count, depth.count, spare, WEFT_SLAB_STRIDE);
    else
        WEFT_PER_ISA(weft_gather_floats)(gemm->dtype, spare, WEFT_SLAB_STRIDE, x, rows.count,
                                         depth.count);
    return (slab){spare, WEFT_SLAB_STRIDE};
}

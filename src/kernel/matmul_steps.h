/* What the kernels of a product share.
 *
 * They multiply words of 32 bits: floats, or pairs of bfloat16 where the CPU multiplies those. A
 * pair holds two steps of the depth. */
#ifndef WEFT_KERNEL_MATMUL_STEPS_H
#define WEFT_KERNEL_MATMUL_STEPS_H

#include "kernel/gather.h"
#include "kernel/product_block.h"

_Static_assert(WEFT_PANEL_COLUMNS == WEFT_WIDEST_VECTOR, "the product reads packed weights");

WEFT_INLINE bool takes_pairs(weft_dtype dtype)
{
    return HAS_PAIRS && dtype == WEFT_BFLOAT16;
}

WEFT_INLINE size_t depth_per_word(weft_dtype dtype)
{
    return takes_pairs(dtype) ? 2 : 1;
}

WEFT_INLINE size_t words_in(weft_dtype dtype, size_t depth)
{
    return takes_pairs(dtype) ? weft_divide_up(depth, 2) : depth;
}

/* The bytes of x or w that make a word. */
WEFT_INLINE size_t bytes_per_word(weft_dtype dtype)
{
    return depth_per_word(dtype) * weft_element_bytes(dtype);
}

/* LANES words from memory that is dense along the depth. */
WEFT_INLINE vec load_along_depth(weft_dtype dtype, const void *from)
{
    return vec_widen(takes_pairs(dtype) ? WEFT_FLOAT32 : dtype, from);
}

/* One word of each of LANES columns, from dense rows. */
WEFT_INLINE vec load_across_columns(weft_dtype dtype, const char *from, ptrdiff_t row_bytes)
{
#if defined(__AVX512BF16__)
    static const uint16_t interleave[] = {0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                          21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                          11, 27, 12, 28, 13, 29, 14, 30, 15, 31};

    if (takes_pairs(dtype)) {
        const __m512i low = _mm512_castsi256_si512(_mm256_loadu_si256((const void *)from));
        const __m256i high = _mm256_loadu_si256((const void *)(from + row_bytes));

        return (vec)_mm512_permutexvar_epi16(_mm512_loadu_si512(interleave),
                                             _mm512_inserti64x4(low, high, 1));
    }
#endif
    (void)row_bytes;
    return vec_widen(dtype, from);
}

/* Where a column starts, among panels that lie `stride` apart. */
WEFT_INLINE size_t panel_offset(size_t column, size_t stride)
{
    return column / WEFT_PANEL_COLUMNS * stride + column % WEFT_PANEL_COLUMNS;
}

WEFT_INLINE size_t padded_columns(const weft_product_tile *tile)
{
    return weft_round_up(tile->columns.count, WEFT_PANEL_COLUMNS);
}

/* Sets `rows` rows of the tile's sums, from `first` on, to the bias or else to zero. */
WEFT_INLINE void start_sums(const weft_product_tile *tile, float *first, size_t rows)
{
    const weft_gemm_args *gemm = tile->gemm;
    const size_t biased = gemm->bias ? tile->columns.count : 0;

    if (gemm->bias)
        weft_widen(gemm->bias_dtype, first,
                   (const char *)gemm->bias +
                       tile->columns.start * weft_element_bytes(gemm->bias_dtype),
                   biased);
    memset(first + biased, 0, (padded_columns(tile) - biased) * sizeof *first);
    for (size_t row = 1; row < rows; row++)
        memcpy(first + row * tile->stride, first, padded_columns(tile) * sizeof *first);
}

/* Rows of words with unit stride. */
typedef struct slab {
    const float *data;
    size_t stride;
} slab;

/* Whether w is read across its columns, as vectors. */
WEFT_INLINE bool has_dense_rows(const weft_gemm_args *gemm)
{
    return gemm->packed || gemm->w.column_stride == 1;
}

/* In w with dense rows, the bytes from a column to the one a panel further on. */
WEFT_INLINE size_t panel_bytes(const weft_gemm_args *gemm)
{
    return (gemm->packed ? gemm->depth : 1) * WEFT_PANEL_COLUMNS * weft_element_bytes(gemm->dtype);
}

WEFT_INLINE weft_prefetch prefetch_runs(const void *start, size_t runs, size_t run_bytes,
                                        int64_t stride)
{
    const size_t lines = weft_divide_up(run_bytes, WEFT_CACHE_LINE);
    return (weft_prefetch){start, lines, runs, lines,
                           (ptrdiff_t)stride - (ptrdiff_t)(lines * WEFT_CACHE_LINE)};
}

/* A cursor over that part of w, in the order of its memory. */
WEFT_INLINE weft_prefetch prefetch_of(const weft_gemm_args *gemm, weft_span depth,
                                      weft_span columns)
{
    const size_t width = weft_element_bytes(gemm->dtype);

    if (depth.count == 0 || columns.count == 0)
        return (weft_prefetch){0};
    const weft_matrix w = weft_weight_from(gemm, depth.start, columns.start);
    if (gemm->packed)
        return prefetch_runs(w.data, weft_divide_up(columns.count, WEFT_PANEL_COLUMNS),
                             depth.count * WEFT_PANEL_COLUMNS * width, (int64_t)panel_bytes(gemm));
    if (w.column_stride == 1)
        return prefetch_runs(w.data, depth.count, columns.count * width,
                             w.row_stride * (int64_t)width);
    if (w.row_stride == 1)
        return prefetch_runs(w.data, columns.count, depth.count * width,
                             w.column_stride * (int64_t)width);
    return (weft_prefetch){0};
}

/* Gives that part of x as words: in place if possible, or else in `spare` with a slab's stride. */
slab WEFT_PER_ISA(weft_read_slab)(const weft_gemm_args *gemm, weft_span rows, weft_span depth,
                                  float *spare);

/* Copies that part of w to panels of words that lie `stride` apart, with zeros beyond the last
 * column. */
void WEFT_PER_ISA(weft_copy_panels)(const weft_gemm_args *gemm, weft_span depth, weft_span columns,
                                    float *to, size_t stride);

/* Whether the columns of w can be read as vectors, for dot products. */
WEFT_INLINE bool has_long_columns(const weft_gemm_args *gemm)
{
    return !gemm->packed && gemm->w.row_stride == 1 && gemm->depth >= LANES;
}

/* It takes small m, and up to MOST_DOT_ROWS rows if w has long columns. */
weft_matmul_kernel WEFT_PER_ISA(weft_small_m_tile);
enum { MOST_DOT_ROWS = 6 };

/* It takes only a multiple of PATCH_COLUMNS, which are whole blocks and whole panels. */
weft_matmul_kernel WEFT_PER_ISA(weft_few_rows_tile);
enum {
    PATCH_COLUMNS = (int)BLOCK_COLUMNS > WEFT_PANEL_COLUMNS ? BLOCK_COLUMNS : WEFT_PANEL_COLUMNS
};

#endif

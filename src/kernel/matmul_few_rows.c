/* A tile of few rows, for which reading w takes about as long as multiplying by it.
 *
 * Each patch of w is read once, into the first-level cache, and all strips of x pass over it.
 * Meanwhile the next part of w is prefetched at an even pace, so that memory is never idle. A sum
 * adds its terms in the order of matmul.c, and so has the same bits. */
#include "kernel/matmul_epilogue.h"
#include "kernel/matmul_steps.h"

enum {
    PATCH_WORDS = 64,
    /* With enough registers, a block of half the width takes two strips at once. */
    TALL_ROWS = BLOCK_VECTORS > 2 ? 2 * BLOCK_ROWS : BLOCK_ROWS,
    PANEL_STRIDE = PATCH_WORDS * WEFT_PANEL_COLUMNS,
    SUMS_STRIDE = WEFT_STEP_COLUMNS + WEFT_PANEL_COLUMNS,
    /* Memory delivers a few streams side by side faster than one. */
    STREAMS = 4,
    PART_COLUMNS = STREAMS * WEFT_PANEL_COLUMNS,
    /* The scratch memory's panels hold the patch, then a copy of x, then the step's sums. */
    X_START = PATCH_WORDS * PATCH_COLUMNS,
    SUMS_START = X_START + WEFT_FEW_ROWS * WEFT_SLAB_STRIDE,
};

_Static_assert(SUMS_START + WEFT_FEW_ROWS * SUMS_STRIDE <= WEFT_STEP_DEPTH * WEFT_STEP_COLUMNS,
               "the sums fit");

/* Prefetches a line of each stream once in every `interval` words that a block multiplies. */
typedef struct pacer {
    const char *line;
    ptrdiff_t apart; /* bytes from a stream to the next */
    size_t words_left, interval;
    size_t lines_left, run_lines;
    ptrdiff_t gap; /* bytes from a run's end to the next one's start */
} pacer;

/* Spreads the runs over so many words. Prefetching past the last run is harmless. */
static pacer pacer_for(weft_prefetch runs, size_t words)
{
    const size_t each = weft_divide_up(runs.runs_left, STREAMS);
    const ptrdiff_t stride = (ptrdiff_t)(runs.run_lines * WEFT_CACHE_LINE) + runs.gap;

    if (each == 0)
        return (pacer){.words_left = SIZE_MAX};
    return (pacer){.line = runs.line,
                   .apart = (ptrdiff_t)each * stride,
                   .words_left = 1,
                   .interval = weft_max(words / (each * runs.run_lines), 1),
                   .lines_left = runs.run_lines,
                   .run_lines = runs.run_lines,
                   .gap = runs.gap};
}

WEFT_INLINE void pace(pacer *self)
{
    if (--self->words_left > 0)
        return;
    self->words_left = self->interval;
#pragma GCC unroll 4
    for (ptrdiff_t i = 0; i < STREAMS; i++)
        __builtin_prefetch(self->line + i * self->apart, 0, 2);
    self->line += WEFT_CACHE_LINE;
    if (--self->lines_left == 0) {
        self->lines_left = self->run_lines;
        self->line += self->gap;
    }
}

/* A strip of x times BLOCK_COLUMNS of a patch. */
typedef struct block {
    const float *x;
    size_t x_stride, words;
    const char *w; /* read only if it has dense rows */
    ptrdiff_t row_bytes;
    size_t panel_bytes;
    float *patch;
    bool is_shared; /* other strips use the patch too */
    /* A step's sums start at zero, wait in `sums` between patches, and end in the result. */
    float *sums, *result;
    size_t result_stride;
    bool starts, ends;
    bool adds; /* to the result */
    pacer ahead;
} block;

WEFT_INLINE size_t vectors_for(size_t rows)
{
    return rows > BLOCK_ROWS ? BLOCK_VECTORS / 2 : BLOCK_VECTORS;
}

WEFT_INLINE void add_products(vec sums[TALL_ROWS][BLOCK_VECTORS], const float *x, size_t stride,
                              const vec words[BLOCK_VECTORS], bool pairs, size_t rows)
{
#pragma GCC unroll 12
    for (size_t i = 0; i < rows; i++, x += stride) {
        const vec factor = pairs ? vec_splat_pair(x) : vec_splat(*x);
#pragma GCC unroll 4
        for (size_t j = 0; j < vectors_for(rows); j++)
            sums[i][j] = pairs ? vec_add_pair_products(sums[i][j], factor, words[j])
                               : sums[i][j] + factor * words[j];
    }
}

WEFT_INLINE void store_sums(float *to, size_t stride, vec sums[TALL_ROWS][BLOCK_VECTORS], bool adds,
                            size_t rows)
{
#pragma GCC unroll 12
    for (size_t i = 0; i < rows; i++, to += stride)
#pragma GCC unroll 4
        for (size_t j = 0; j < vectors_for(rows); j++)
            vec_store(to + j * LANES, adds ? vec_load(to + j * LANES) + sums[i][j] : sums[i][j]);
}

/* With `copies`, it reads w in place and fills the patch for any strips that follow. */
WEFT_INLINE void multiply_rows(weft_dtype dtype, block *b, bool copies, size_t rows)
{
    const ptrdiff_t row_bytes = b->row_bytes;
    const weft_format in_w = {dtype, b->panel_bytes / weft_element_bytes(dtype)};
    const float *x = b->x, *const end = x + b->words;
    const size_t x_stride = b->x_stride;
    const char *w = b->w;
    float *patch = b->patch;
    const bool is_shared = b->is_shared && rows <= BLOCK_ROWS;
    pacer ahead = b->ahead;
    vec sums[TALL_ROWS][BLOCK_VECTORS];

#pragma GCC unroll 12
    for (size_t i = 0; i < rows; i++)
#pragma GCC unroll 4
        for (size_t j = 0; j < vectors_for(rows); j++)
            sums[i][j] = b->starts ? (vec){0} : vec_load(b->sums + i * SUMS_STRIDE + j * LANES);
    do {
        vec words[BLOCK_VECTORS];

        pace(&ahead);
#pragma GCC unroll 4
        for (size_t j = 0, column = 0; j < vectors_for(rows); j++, column += LANES) {
            float *copy = patch + panel_offset(column, PANEL_STRIDE);

            words[j] = copies
                           ? load_across_columns(dtype, w + column_offset(in_w, column), row_bytes)
                           : vec_load(copy);
            if (copies && is_shared)
                vec_store(copy, words[j]);
        }
        add_products(sums, x, x_stride, words, takes_pairs(dtype), rows);
        if (copies)
            w += row_bytes * (ptrdiff_t)depth_per_word(dtype);
        patch += WEFT_PANEL_COLUMNS;
    } while (++x < end);
    if (!b->ends)
        store_sums(b->sums, SUMS_STRIDE, sums, false, rows);
    else if (b->adds)
        store_sums(b->result, b->result_stride, sums, true, rows);
    else
        store_sums(b->result, b->result_stride, sums, false, rows);
    b->ahead = ahead;
}

/* Each number of rows gets its own loop. */
WEFT_INLINE void multiply_any_rows(weft_dtype dtype, block *b, bool copies, size_t rows)
{
#pragma GCC unroll 12
    for (size_t constant = BLOCK_ROWS; constant > 0; constant--)
        if (rows == constant)
            multiply_rows(dtype, b, copies, constant);
}

WEFT_INLINE void multiply_tall_rows(weft_dtype dtype, block *b, size_t rows)
{
#pragma GCC unroll 6
    for (size_t constant = TALL_ROWS; constant > BLOCK_ROWS; constant--)
        if (rows == constant && !takes_pairs(dtype))
            multiply_rows(dtype, b, true, constant);
}

__attribute__((noinline)) static void multiply_tall(weft_dtype dtype, block *b, size_t rows)
{
    WITH_CONSTANT_TYPE(multiply_tall_rows, dtype, b, rows);
}

__attribute__((noinline)) static void multiply_copying(weft_dtype dtype, block *b, size_t rows)
{
    WITH_CONSTANT_TYPE(multiply_any_rows, dtype, b, true, rows);
}

__attribute__((noinline)) static void multiply_copied(weft_dtype dtype, block *b, size_t rows)
{
    if (takes_pairs(dtype))
        multiply_any_rows(WEFT_BFLOAT16, b, false, rows);
    else
        multiply_any_rows(WEFT_FLOAT32, b, false, rows);
}

/* Meanwhile the inputs arrive for one row of a deferred epilogue. */
WEFT_INLINE void multiply_strip(const weft_product_tile *tile, block *b, bool copies, size_t rows)
{
    const epilogue_rows pending = take_rows(tile->deferred, 1, WEFT_STEP_COLUMNS);

    for (size_t column = 0; column < pending.columns; column += EPILOGUE_STEP)
        prefetch_panel(&pending, 1, column);
    if (rows > BLOCK_ROWS)
        multiply_tall(tile->gemm->dtype, b, rows);
    else
        (copies ? multiply_copying : multiply_copied)(tile->gemm->dtype, b, rows);
    for (size_t column = 0; column < pending.columns; column += EPILOGUE_STEP)
        WITH_CONSTANT_TYPE(store_panel, pending.dtype, &pending, 1, column);
}

/* A rectangle of w. */
typedef struct area {
    weft_span depth, columns;
} area;

typedef struct job {
    const weft_product_tile *tile;
    float *scratch;
    /* The strips are as even as can be: one of a row or two could not keep the multipliers busy. */
    size_t strips, short_rows, long_strips;
    weft_span step;
    const float *x; /* of the step */
    block block;
} job;

static size_t end_of(weft_span span)
{
    return span.start + span.count;
}

/* Whether the memory of w runs across the tile. Otherwise it runs along the depth. */
static bool runs_across(const weft_gemm_args *gemm)
{
    return !gemm->packed && gemm->w.column_stride == 1;
}

static void multiply_patch(job *self, weft_span depth, size_t first_column)
{
    const weft_product_tile *tile = self->tile;
    const weft_gemm_args *gemm = tile->gemm;
    const bool is_vectors = has_dense_rows(gemm) && depth.count % depth_per_word(gemm->dtype) == 0;
    /* A second strip would multiply while no w arrives. Pairs are so fast that it hardly matters.
     */
    const bool is_tall = is_vectors && self->strips > 1 && tile->rows.count <= TALL_ROWS &&
                         !takes_pairs(gemm->dtype);
    const size_t strips = is_tall ? 1 : self->strips, width = BLOCK_COLUMNS / (is_tall ? 2 : 1);
    block *b = &self->block;

    if (!is_vectors)
        WEFT_PER_ISA(weft_copy_panels)(gemm, depth, (weft_span){first_column, PATCH_COLUMNS},
                                       self->scratch, PANEL_STRIDE);
    b->words = words_in(gemm->dtype, depth.count);
    b->starts = depth.start == self->step.start;
    b->ends = end_of(depth) == end_of(self->step);
    for (size_t column = 0; column < PATCH_COLUMNS; column += width) {
        const size_t in_tile = first_column - tile->columns.start + column;

        b->x = self->x + words_in(gemm->dtype, depth.start - self->step.start);
        b->w = weft_weight_from(gemm, depth.start, first_column + column).data;
        b->patch = self->scratch + column;
        b->sums = self->scratch + SUMS_START + (runs_across(gemm) ? in_tile : column);
        b->result = tile->sums + in_tile;
        for (size_t i = 0; i < strips; i++) {
            const size_t rows =
                is_tall ? tile->rows.count : self->short_rows + (i < self->long_strips);

            multiply_strip(tile, b, is_vectors && i == 0, rows);
            b->x += rows * b->x_stride;
            b->sums += rows * SUMS_STRIDE;
            b->result += rows * b->result_stride;
        }
    }
}

static size_t patch_depth(const weft_gemm_args *gemm)
{
    return PATCH_WORDS * depth_per_word(gemm->dtype);
}

/* A part is what is prefetched at once. It is long in the direction in which w's memory runs. */
static area part_at(const weft_product_tile *tile, size_t k, size_t column)
{
    const weft_gemm_args *gemm = tile->gemm;
    const size_t end = column < end_of(tile->columns) ? end_of(tile->columns) : gemm->columns;
    const bool across = runs_across(gemm);

    return (area){
        weft_span_window((weft_span){0, gemm->depth}, k,
                         across ? patch_depth(gemm) : WEFT_STEP_DEPTH),
        weft_span_window((weft_span){0, end}, column, across ? tile->columns.count : PART_COLUMNS)};
}

/* After the tile's last part comes the first of the next tile. */
static area part_after(const weft_product_tile *tile, area part)
{
    if (end_of(part.columns) < end_of(tile->columns))
        return part_at(tile, part.depth.start, end_of(part.columns));
    if (end_of(part.depth) < tile->gemm->depth)
        return part_at(tile, end_of(part.depth), tile->columns.start);
    return part_at(tile, 0, end_of(tile->columns));
}

static void multiply_part(job *self, area part, area next)
{
    const weft_gemm_args *gemm = self->tile->gemm;
    const size_t blocks = self->strips * part.columns.count / BLOCK_COLUMNS;

    self->block.ahead = pacer_for(prefetch_of(gemm, next.depth, next.columns),
                                  blocks * words_in(gemm->dtype, part.depth.count));
    for (size_t column = 0; column < part.columns.count; column += PATCH_COLUMNS)
        for (size_t k = 0; k < part.depth.count; k += patch_depth(gemm))
            multiply_patch(self, weft_span_window(part.depth, k, patch_depth(gemm)),
                           part.columns.start + column);
}

void WEFT_PER_ISA(weft_few_rows_tile)(const weft_product_tile *tile, weft_matmul_scratch *scratch)
{
    const weft_gemm_args *gemm = tile->gemm;
    const size_t rows = tile->rows.count, strips = weft_divide_up(rows, BLOCK_ROWS);
    job self = {tile, scratch->panels, strips, rows / strips, rows % strips};
    area part = part_at(tile, 0, tile->columns.start);

    self.block =
        (block){.row_bytes = gemm->w.row_stride * (ptrdiff_t)weft_element_bytes(gemm->dtype),
                .panel_bytes = panel_bytes(gemm),
                .is_shared = strips > 1,
                .result_stride = tile->stride};
    if (gemm->bias || gemm->depth == 0)
        start_sums(tile, tile->sums, rows);
    for (size_t k = 0; k < gemm->depth; k += WEFT_STEP_DEPTH) {
        self.step = weft_span_window((weft_span){0, gemm->depth}, k, WEFT_STEP_DEPTH);
        const slab x =
            WEFT_PER_ISA(weft_read_slab)(gemm, tile->rows, self.step, self.scratch + X_START);

        self.x = x.data;
        self.block.x_stride = x.stride;
        self.block.adds = k > 0 || gemm->bias;
        while (part.depth.start < end_of(self.step) && part.columns.start < end_of(tile->columns)) {
            const area next = part_after(tile, part);

            multiply_part(&self, part, next);
            part = next;
        }
    }
}

/* A tile of a product: each step copies part of w to panels, and strips of x pass over them. */
#include "kernel/matmul_epilogue.h"
#include "kernel/matmul_steps.h"

/* Eight rows go as four and four: two rows alone could not keep the multipliers busy. */
static size_t strip_rows(size_t left)
{
    return left > BLOCK_ROWS && left <= 8 ? 4 : weft_min(left, BLOCK_ROWS);
}

/* One step of w as panels of float32, or of pairs. */
typedef struct step {
    weft_span depth;
    const float *panels;
    size_t panel_stride;
    weft_prefetch next; /* the part of w to prefetch meanwhile */
} step;

/* Prefetches the step after `done`, or at the end of the depth the first step of the next columns.
 * Waiting for that memory would take up to a fifth of the time. */
static weft_prefetch prefetch_after(const weft_product_tile *tile, weft_span done)
{
    const weft_gemm_args *f = tile->gemm;
    const bool goes_on = done.start + done.count < f->depth;
    const weft_span depth = weft_span_window(
        (weft_span){0, f->depth}, goes_on ? done.start + done.count : 0, WEFT_STEP_DEPTH);
    const weft_span columns = weft_span_window(
        (weft_span){0, f->columns}, tile->columns.start + (goes_on ? 0 : tile->columns.count),
        tile->columns.count);

    return tile->has_panels ? (weft_prefetch){0} : prefetch_of(f, depth, columns);
}

static step read_step(const weft_product_tile *tile, weft_span depth, weft_matmul_scratch *scratch)
{
    const weft_gemm_args *gemm = tile->gemm;
    const size_t stride = words_in(gemm->dtype, depth.count) * WEFT_PANEL_COLUMNS;

    if (gemm->packed && gemm->dtype == WEFT_FLOAT32)
        return (step){depth, weft_weight_from(gemm, depth.start, tile->columns.start).data,
                      gemm->depth * WEFT_PANEL_COLUMNS, prefetch_after(tile, depth)};
    if (!tile->has_panels)
        WEFT_PER_ISA(weft_copy_panels)(gemm, depth, tile->columns, scratch->panels, stride);
    return (step){depth, scratch->panels, stride, prefetch_after(tile, depth)};
}

/* One block of a full strip. */
__attribute__((noinline)) static void multiply_prefetching(weft_product strip, weft_format format,
                                                           size_t column, weft_prefetch *next)
{
    weft_prefetch prefetch = *next;

    strip.a_depth_stride = 1;
    strip.b_stride = WEFT_PANEL_COLUMNS;
    strip.rescale = NULL;
    if (HAS_PAIRS && format.pairs)
        multiply_block_prefetching(&strip, (weft_format){WEFT_FLOAT32, format.panel_stride, true},
                                   0, column, BLOCK_ROWS, BLOCK_VECTORS, &prefetch);
    else
        multiply_block_prefetching(&strip, (weft_format){WEFT_FLOAT32, format.panel_stride}, 0,
                                   column, BLOCK_ROWS, BLOCK_VECTORS, &prefetch);
    *next = prefetch;
}

/* Multiplies the first `columns` of the strip, interleaved with the `pending` epilogue. Each block
 * prefetches its own output and its part of the epilogue. */
WEFT_INLINE void multiply_along(const weft_product *strip, weft_format format, size_t columns,
                                const epilogue_rows *pending, weft_prefetch *next)
{
    const ptrdiff_t c_stride = (ptrdiff_t)(strip->c_stride * sizeof(float));
    const size_t pending_rows = weft_min(pending->rows, BLOCK_ROWS);

    for (size_t column = 0; column < columns; column += BLOCK_COLUMNS) {
        const size_t width =
            column < pending->columns ? weft_min(BLOCK_COLUMNS, pending->columns - column) : 0;

        for (size_t i = 0; i < BLOCK_COLUMNS; i += EPILOGUE_STEP)
            prefetch_lines(strip->c + column + i, c_stride, weft_min(strip->rows, BLOCK_ROWS),
                           true);
        for (size_t i = 0; i < width; i += EPILOGUE_STEP)
            prefetch_panel(pending, pending_rows, column + i);
        if (next->runs_left > 0 && strip->rows == BLOCK_ROWS)
            multiply_prefetching(*strip, format, column, next);
        else
            multiply_panel(strip, format, column, BLOCK_VECTORS);
        for (size_t i = 0; i < width; i += EPILOGUE_STEP)
            WITH_CONSTANT_TYPE(store_panel, pending->dtype, pending, pending_rows, column + i);
    }
}

/* multiply_along for a full strip of a float32 ping-pong, with its known values as constants. */
__attribute__((noinline)) static void multiply_ping_pong(weft_product strip, size_t panel_stride,
                                                         epilogue_rows pending, weft_prefetch *next)
{
    strip.rows = pending.rows = BLOCK_ROWS;
    strip.c_stride = pending.stride = pending.columns = WEFT_STEP_COLUMNS;
    strip.a_depth_stride = 1;
    strip.b_stride = WEFT_PANEL_COLUMNS;
    strip.rescale = NULL;
    pending.dtype = WEFT_FLOAT32;
    pending.adds = false;
    pending.reuses = true;
    multiply_along(&strip, (weft_format){WEFT_FLOAT32, panel_stride}, WEFT_STEP_COLUMNS, &pending,
                   next);
}

WEFT_INLINE void multiply_strip(const weft_product *strip, weft_format format,
                                weft_deferred *deferred, weft_prefetch *next)
{
    const size_t whole = strip->columns / BLOCK_COLUMNS * BLOCK_COLUMNS;
    const epilogue_rows pending = take_rows(deferred, strip->rows, whole);

    if (pending.reuses && pending.rows == BLOCK_ROWS && pending.dtype == WEFT_FLOAT32) {
        multiply_ping_pong(*strip, format.panel_stride, pending, next);
        return;
    }
    multiply_along(strip, format, whole, &pending, next);
    for (size_t column = whole; column < strip->columns; column += LANES)
        multiply_panel(strip, format, column, 1);
}

/* `rows` count from the tile's first. */
WEFT_INLINE void multiply_slab(const weft_product_tile *tile, step *w, slab x, weft_span rows,
                               bool pairs)
{
    const bool biased = w->depth.start == 0 && tile->gemm->bias;

    for (size_t row = 0; row < rows.count; row += strip_rows(rows.count - row)) {
        const size_t at = (rows.start + row) * tile->stride;
        const weft_product strip = {.rows = strip_rows(rows.count - row),
                                    .columns = padded_columns(tile),
                                    .depth = weft_divide_up(w->depth.count, pairs ? 2 : 1),
                                    .a = x.data + row * x.stride,
                                    .a_row_stride = x.stride,
                                    .a_depth_stride = 1,
                                    .b = w->panels,
                                    .b_stride = WEFT_PANEL_COLUMNS,
                                    .c = tile->sums + at,
                                    .c_stride = tile->stride,
                                    .add = biased || tile->accumulates || w->depth.start > 0};

        if (tile->steps == WEFT_LAST_STEP && w->depth.start > 0)
            memcpy(strip.c, tile->leading_sums + at, strip.rows * tile->stride * sizeof(float));
        else if (biased)
            start_sums(tile, strip.c, strip.rows);
        multiply_strip(&strip, (weft_format){WEFT_FLOAT32, w->panel_stride, pairs}, tile->deferred,
                       &w->next);
    }
}

static void multiply_step(const weft_product_tile *tile, weft_span depth,
                          weft_matmul_scratch *scratch)
{
    step w = read_step(tile, depth, scratch);

    for (size_t row = 0; row < tile->rows.count; row += WEFT_SLAB_ROWS) {
        const weft_span rows = weft_span_window(tile->rows, row, WEFT_SLAB_ROWS);
        const slab x = WEFT_PER_ISA(weft_read_slab)(tile->gemm, rows, depth, scratch->slab);

        if (takes_pairs(tile->gemm->dtype))
            multiply_slab(tile, &w, x, (weft_span){row, rows.count}, true);
        else
            multiply_slab(tile, &w, x, (weft_span){row, rows.count}, false);
    }
}

static void multiply_steps(const weft_product_tile *tile, weft_matmul_scratch *scratch)
{
    const size_t depth = tile->gemm->depth;
    const size_t last = depth > 0 ? (depth - 1) / WEFT_STEP_DEPTH * WEFT_STEP_DEPTH : 0;
    const size_t end = tile->steps == WEFT_LEADING_STEPS ? last : depth;

    if (depth == 0 && tile->steps != WEFT_LEADING_STEPS)
        start_sums(tile, tile->sums, tile->rows.count);
    for (size_t k = tile->steps == WEFT_LAST_STEP ? last : 0; k < end; k += WEFT_STEP_DEPTH)
        multiply_step(tile, (weft_span){k, weft_min(WEFT_STEP_DEPTH, end - k)}, scratch);
}

/* For so few rows, transposing w pays only if that yields pairs. */
static bool prefers_dots(const weft_gemm_args *gemm)
{
    return gemm->rows <= MOST_DOT_ROWS && has_long_columns(gemm) && !takes_pairs(gemm->dtype);
}

void WEFT_PER_ISA(weft_matmul_tile)(const weft_product_tile *tile, weft_matmul_scratch *scratch)
{
    weft_product_tile patches = *tile, rest = *tile;

    if (weft_is_small_m(tile->gemm) || prefers_dots(tile->gemm)) {
        WEFT_PER_ISA(weft_small_m_tile)(tile, scratch);
        return;
    }
    if (weft_has_few_rows(tile->gemm) && tile->columns.count >= PATCH_COLUMNS) {
        patches.columns.count -= tile->columns.count % PATCH_COLUMNS;
        WEFT_PER_ISA(weft_few_rows_tile)(&patches, scratch);
        rest.columns = weft_span_window(tile->columns, patches.columns.count, SIZE_MAX);
        rest.sums += patches.columns.count;
    }
    if (rest.columns.count > 0)
        multiply_steps(&rest, scratch);
}

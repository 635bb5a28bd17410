#include "matmul/blocks.h"

enum {
    /* Narrower parts would spend their time reading x. */
    MIN_PART_COLUMNS = 64,
    /* Whole register blocks, which are 6 or 4 rows. */
    ROW_MULTIPLE = 12,
};

_Static_assert(WEFT_CHUNK_GRAIN % WEFT_STEP_COLUMNS == 0, "chunks cut full strips between rows");

static size_t strip_columns(const weft_gemm_args *gemm)
{
    return weft_is_small_m(gemm) ? WEFT_SMALL_M_COLUMNS : WEFT_STEP_COLUMNS;
}

static size_t blocks_in_strip(const weft_gemm_args *gemm)
{
    return weft_divide_up(gemm->rows, WEFT_BLOCK_ROWS);
}

static size_t rows_in_part(size_t rows, size_t parts)
{
    return weft_round_up(weft_max(weft_divide_up(rows, weft_max(parts, 1)), 1), ROW_MULTIPLE);
}

void weft_blocks_lay_out(weft_products *products)
{
    for (weft_problem *each = products->problems; each < products->problems + products->count;
         each++) {
        const weft_gemm_args *f = &each->gemm;
        const size_t floats = f->rows * weft_round_up(f->columns, WEFT_PANEL_COLUMNS);

        each->range = (weft_span){products->floats, weft_round_up(floats, WEFT_CHUNK_GRAIN)};
        each->first_block = products->blocks;
        products->floats += each->range.count;
        products->blocks += weft_divide_up(f->columns, strip_columns(f)) * blocks_in_strip(f);
    }
}

/* The last problem that starts at or before `key`, a block number or an offset in the sequence. */
static const weft_problem *find_problem(const weft_products *products, size_t key, bool is_number)
{
    const weft_problem *first = products->problems;

    for (size_t count = products->count; count > 1; count -= count / 2) {
        const weft_problem *middle = first + count / 2;
        first = (is_number ? middle->first_block : middle->range.start) <= key ? middle : first;
    }
    return first;
}

/* The block of `problem` in strip `strip` that has `rows`. */
static weft_block block_of(const weft_problem *problem, size_t strip, weft_span rows)
{
    const weft_gemm_args *f = &problem->gemm;
    const weft_span columns =
        weft_span_window((weft_span){0, f->columns}, strip * strip_columns(f), strip_columns(f));
    const size_t stride = weft_round_up(columns.count, WEFT_PANEL_COLUMNS);
    const bool last =
        columns.start + columns.count == f->columns && rows.start + rows.count == f->rows;

    return (weft_block){problem, rows, columns, stride,
                        weft_span_window(problem->range,
                                         columns.start * f->rows + rows.start * stride,
                                         last ? SIZE_MAX : rows.count * stride)};
}

weft_block weft_block_get(const weft_products *products, size_t index)
{
    const weft_problem *problem = find_problem(products, index, true);
    const size_t rows = problem->gemm.rows, blocks = blocks_in_strip(&problem->gemm);
    const size_t number = index - problem->first_block, each = rows_in_part(rows, blocks);

    return block_of(problem, number / blocks,
                    weft_span_window((weft_span){0, rows}, number % blocks * each, each));
}

size_t weft_block_index_at(const weft_products *products, size_t offset)
{
    const weft_problem *problem = find_problem(products, offset, false);
    const weft_gemm_args *f = &problem->gemm;
    /* NOLINTBEGIN(clang-analyzer-core.DivideZero): a problem that holds an offset has rows */
    const size_t strip = weft_min((offset - problem->range.start) / (strip_columns(f) * f->rows),
                                  (f->columns - 1) / strip_columns(f));
    const weft_block whole = block_of(problem, strip, (weft_span){0, f->rows});
    const size_t row = weft_min((offset - whole.range.start) / whole.stride, f->rows - 1);

    return problem->first_block + strip * blocks_in_strip(f) +
           row / rows_in_part(f->rows, blocks_in_strip(f));
    /* NOLINTEND(clang-analyzer-core.DivideZero) */
}

weft_block weft_block_part(weft_block block, size_t index, size_t parts)
{
    const size_t width =
        weft_round_up(weft_divide_up(block.columns.count, parts), MIN_PART_COLUMNS);
    const size_t across = weft_divide_up(block.columns.count, width);
    const size_t height = rows_in_part(block.rows.count, parts / across);
    const size_t row = index / across * height, column = index % across * width;

    block.rows = weft_span_window(block.rows, row, height);
    block.columns = weft_span_window(block.columns, column, width);
    block.range.start += row * block.stride + column;
    return block;
}

weft_epilogue weft_block_take_epilogue(const weft_block *block, weft_span *rest)
{
    const weft_problem *problem = block->problem;
    const size_t at = rest->start - block->range.start;
    const size_t row = at / block->stride, column = at % block->stride;
    const size_t length = weft_min(block->stride - column, rest->count);
    const size_t rows = weft_min(column == 0 ? weft_max(rest->count / block->stride, 1) : 1,
                                 block->rows.count - weft_min(row, block->rows.count));
    weft_epilogue epilogue = {.dtype = problem->gemm.dtype, .rows = rows, .stride = block->stride};

    *rest = weft_span_window(*rest, rows > 0 ? rows * length : SIZE_MAX, SIZE_MAX);
    epilogue.columns = rows > 0 ? weft_span_window(block->columns, column, length).count : 0;
    if (epilogue.columns > 0)
        epilogue.y = weft_matrix_from(problem->y, epilogue.dtype,
                                      block->rows.start + row - problem->own_rows.start,
                                      block->columns.start + column);
    return epilogue;
}

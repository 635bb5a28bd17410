/* The epilogue of a product: adds the ranks' inputs and rounds the sum into y. */
#include "kernel/matmul_epilogue.h"

/* A strip's part of a row of y is too short for the hardware prefetcher. */
enum { ROWS_AHEAD = 2 };

static void prefetch_row(const weft_epilogue *epilogue, size_t row)
{
    const size_t columns = weft_min(epilogue->columns, WEFT_STEP_COLUMNS);

    for (size_t column = 0; column < columns; column += WEFT_PANEL_COLUMNS)
        prefetch_to_write(weft_matrix_from(epilogue->y, epilogue->dtype, row, column).data);
}

/* Inputs are padded to whole panels, so even the last columns are added as a vector. */
WEFT_INLINE vec add_inputs(const weft_epilogue *epilogue, size_t row, size_t column)
{
    vec sum = vec_load(input_at(epilogue, 0, row, column));

    for (size_t input = 1; input < epilogue->input_count; input++)
        sum += vec_load(input_at(epilogue, input, row, column));
    return sum;
}

WEFT_INLINE void store_row(weft_dtype dtype, weft_epilogue d, size_t row)
{
    const size_t width = weft_element_bytes(dtype);
    char *y = weft_matrix_from(d.y, dtype, row, 0).data;
    size_t column = 0;

    for (; d.y.column_stride == 1 && column + LANES <= d.columns; column += LANES)
        store_vector(dtype, y + column * width, add_inputs(&d, row, column), d.input_count > 1);
    for (; column < d.columns; column += LANES) {
        float rounded[LANES];

        store_vector(dtype, rounded, add_inputs(&d, row, column), d.input_count > 1);
        for (size_t i = 0; i < weft_min(LANES, d.columns - column); i++)
            memcpy(weft_matrix_from(d.y, dtype, row, column + i).data, (char *)rounded + i * width,
                   width);
    }
}

void WEFT_PER_ISA(weft_run_epilogue)(const weft_epilogue *epilogue)
{
    for (size_t row = epilogue->row; row < epilogue->rows; row++) {
        if (row + ROWS_AHEAD < epilogue->rows)
            prefetch_row(epilogue, row + ROWS_AHEAD);
        WITH_CONSTANT_TYPE(store_row, epilogue->dtype, *epilogue, row);
    }
}

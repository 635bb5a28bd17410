/* The end of a product: adding the ranks' terms, and rounding them into y. */
#include "kernel/matmul_band.h"

/* A strip's piece of a row of y is too short for the hardware to see a stream in it. */
enum { ROWS_AHEAD = 2 };

static void fetch_row(const weft_delivery *delivery, size_t row)
{
    const size_t columns = weft_min(delivery->columns, WEFT_STEP_COLUMNS);

    for (size_t column = 0; column < columns; column += WEFT_PANEL_COLUMNS)
        prefetch_to_write(weft_matrix_from(delivery->y, delivery->dtype, row, column).data);
}

/* Terms are padded to whole panels, so even the last columns are added as a vector. */
WEFT_INLINE vec add_terms(const weft_delivery *delivery, size_t row, size_t column)
{
    vec sum = vec_load(term_at(delivery, 0, row, column));

    for (size_t term = 1; term < delivery->term_count; term++)
        sum += vec_load(term_at(delivery, term, row, column));
    return sum;
}

WEFT_INLINE void deliver_row(weft_dtype dtype, weft_delivery d, size_t row)
{
    const size_t width = weft_element_bytes(dtype);
    char *y = weft_matrix_from(d.y, dtype, row, 0).data;
    size_t column = 0;

    for (; d.y.column_stride == 1 && column + LANES <= d.columns; column += LANES)
        deliver_vector(dtype, y + column * width, add_terms(&d, row, column), d.term_count > 1);
    for (; column < d.columns; column += LANES) {
        float rounded[LANES];

        deliver_vector(dtype, rounded, add_terms(&d, row, column), d.term_count > 1);
        for (size_t i = 0; i < weft_min(LANES, d.columns - column); i++)
            memcpy(weft_matrix_from(d.y, dtype, row, column + i).data, (char *)rounded + i * width,
                   width);
    }
}

void WEFT_PER_ISA(weft_deliver)(const weft_delivery *delivery)
{
    for (size_t row = delivery->row; row < delivery->rows; row++) {
        if (row + ROWS_AHEAD < delivery->rows)
            fetch_row(delivery, row + ROWS_AHEAD);
        WITH_CONSTANT_TYPE(deliver_row, delivery->dtype, *delivery, row);
    }
}

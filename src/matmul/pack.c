/* Packs a weight into panels, in its own type. */
#include "base/settings.h"
#include "matmul/products.h"

#include <string.h>

/* A cache line of either type, so that a transposed weight is read once. */
enum { ROWS_AT_ONCE = 32 };

static inline void pack_rows(weft_dtype dtype, char *to, weft_matrix from, size_t rows,
                             size_t columns)
{
    const size_t width = weft_element_bytes(dtype);

    memset(to, 0, rows * WEFT_PANEL_COLUMNS * width);
    for (size_t row = 0; row < rows; row++)
        for (size_t column = 0; column < columns; column++)
            memcpy(to + (row * WEFT_PANEL_COLUMNS + column) * width,
                   weft_matrix_from(from, dtype, row, column).data, width);
}

static weft_status pack(weft_dtype dtype, int64_t k, int64_t n, weft_matrix w, weft_matrix packed)
{
    const size_t depth = (size_t)k, columns = (size_t)n;

    WEFT_TRY(weft_check_product_type(dtype));
    WEFT_TRY(weft_check_range("k", k, 0, INT32_MAX));
    WEFT_TRY(weft_check_range("n", n, 0, INT32_MAX));
    WEFT_TRY(weft_matrix_read(&w, "w", dtype, depth, columns));
    WEFT_TRY(weft_matrix_read(&packed, "packed", dtype, depth, columns));
    if (!w.data || !packed.data)
        return WEFT_OK; /* the weight is empty */
    if (w.data == packed.data)
        return weft_fail(WEFT_ERR_INVALID, "packed is the same memory as w, but must be its own");

    for (size_t row = 0; row < depth; row += ROWS_AT_ONCE) {
        for (size_t column = 0; column < columns; column += WEFT_PANEL_COLUMNS) {
            const size_t at = column * depth + row * WEFT_PANEL_COLUMNS;
            char *to = (char *)packed.data + at * weft_element_bytes(dtype);
            const weft_matrix from = weft_matrix_from(w, dtype, row, column);
            const size_t height = weft_min(ROWS_AT_ONCE, depth - row);
            const size_t width = weft_min(WEFT_PANEL_COLUMNS, columns - column);

            /* Each branch compiles to its own loops. */
            if (dtype == WEFT_FLOAT32)
                pack_rows(WEFT_FLOAT32, to, from, height, width);
            else
                pack_rows(WEFT_FLOAT16, to, from, height, width);
        }
    }
    return WEFT_OK;
}

weft_status weft_matmul_pack(weft_dtype dtype, int64_t k, int64_t n, weft_matrix w, void *packed)
{
    return weft_in("matmul_pack", pack(dtype, k, n, w, (weft_matrix){packed}));
}

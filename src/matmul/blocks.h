/* Cuts the sequence of results (see products.h) into the blocks in which it is computed. A block is
 * some rows of a strip, and so a span of the sequence. */
#ifndef WEFT_MATMUL_BLOCKS_H
#define WEFT_MATMUL_BLOCKS_H

#include "matmul/products.h"

enum {
    /* Each block copies its columns of w, so it is as tall as its sums allow. */
    WEFT_BLOCK_ROWS = 1020,
    WEFT_BLOCK_FLOATS = WEFT_BLOCK_ROWS * WEFT_STEP_COLUMNS + WEFT_CHUNK_GRAIN,
};

typedef struct weft_block {
    const weft_problem *problem;
    weft_span rows, columns;
    size_t stride;   /* of its rows in the sequence */
    weft_span range; /* in the sequence; a product's last block includes the padding */
} weft_block;

/* Gives each problem its range in the sequence and its block numbers. */
void weft_blocks_lay_out(weft_products *products);

weft_block weft_block_get(const weft_products *products, size_t index);

/* The number of the block that holds the float at `offset`. */
size_t weft_block_index_at(const weft_products *products, size_t offset);

/* Part `index` of about `parts` that threads can compute side by side. It may be empty. */
weft_block weft_block_part(weft_block block, size_t index, size_t parts);

/* Takes the first rectangle off `rest`, a span of the block, and returns its epilogue. The caller
 * sets the inputs. An epilogue of padding only has no columns. */
weft_epilogue weft_block_take_epilogue(const weft_block *block, weft_span *rest);

#endif

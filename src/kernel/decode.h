/* The arguments of the decoding kernel: a few queries that share a head of keys and values. */
#ifndef WEFT_KERNEL_DECODE_H
#define WEFT_KERNEL_DECODE_H

#include "kernel/head.h"

enum { WEFT_DECODE_KEYS = 512, WEFT_DECODE_ROWS = 16 };

/* Attention over some keys, not yet divided by `sum`. A key's weight is exp(score - base). */
typedef struct weft_decode_sums {
    float base, sum;
    float out[];
} weft_decode_sums;

/* One head of one query. */
typedef struct weft_decode_row {
    const void *q;
    weft_span keys; /* those of the tile that it sees */
    int32_t position;
    float alibi_slope;
    weft_decode_sums *result;
} weft_decode_row;

typedef struct weft_decode_tile {
    weft_dtype dtype;
    size_t size, value_size;
    float scale, softcap;
    size_t key_count; /* from 1 to WEFT_DECODE_KEYS */
    weft_rows k, v;
    const int32_t *positions; /* of the keys; only ALiBi reads them */
    size_t row_count;
    weft_decode_row rows[WEFT_DECODE_ROWS];
} weft_decode_tile;

typedef void weft_decode_kernel(const weft_decode_tile *tile);

#endif

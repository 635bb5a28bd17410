/* Which keys a query sees. */
#ifndef WEFT_ATTENTION_MASK_H
#define WEFT_ATTENTION_MASK_H

#include "base/numbers.h"

#include <weft/attention.h>

typedef struct weft_mask {
    size_t length;
    size_t rows; /* 1: the same for every batch row */
    bool causal;
    size_t window; /* 0: none */

    size_t document_rows, document_count; /* 0: none */
    size_t *document_ends;                /* cumulative over all rows */
    size_t interval_rows;                 /* 0: none */
    int32_t *first_key, *end_key;
} weft_mask;

/* Checks and copies the options' rules. Close the mask even if this fails. */
weft_status weft_mask_open(weft_mask *mask, const weft_attention_options *options);
void weft_mask_close(weft_mask *mask);

/* Gives the mask with a call's `window`. The result borrows the arrays of `mask`. */
weft_status weft_mask_for_call(const weft_mask *mask, int64_t window, weft_mask *result);

/* Fails unless each of `rows` times `queries` intervals lies within `keys`. */
weft_status weft_intervals_check(const int32_t *first_key, const int32_t *end_key, size_t rows,
                                 size_t queries, size_t keys);

/* The keys that one query sees. */
weft_span weft_mask_keys(const weft_mask *mask, size_t row, size_t position);

/* The keys that a run of queries sees, over all rows. */
typedef struct weft_key_range {
    weft_span keys; /* the shortest run that holds all visible keys */
    double pairs;   /* the number of visible (query, key) pairs */
} weft_key_range;

weft_key_range weft_mask_key_range(const weft_mask *mask, weft_span queries);

/* Writes the intervals of `tokens` queries, which `runs` hold, as [rows][tokens]. */
void weft_mask_write(const weft_mask *mask, const weft_span *runs, size_t tokens,
                     int32_t *first_key, int32_t *end_key);

uint64_t weft_mask_digest_documents(const weft_mask *mask);
uint64_t weft_mask_digest_intervals(const weft_mask *mask);

#endif

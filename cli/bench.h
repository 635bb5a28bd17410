/* What the parts of weft bench share. */
#ifndef WEFT_CLI_BENCH_H
#define WEFT_CLI_BENCH_H

#include "base/error.h"

#include <weft/weft.h>

typedef struct bench {
    weft_group *group;
    int rank, size;
    bool json, shared, full;
    int64_t min_bytes, max_bytes, factor, repeats;
    int64_t length, heads, kv_heads, head_size, threads;
    size_t rows;   /* printed so far */
    int64_t wrong; /* elements, over all rows and ranks */
} bench;

/* Median seconds of one call of `run`, on the rank that took longest. */
weft_status bench_time(const bench *self, weft_function *run, void *context, double *seconds);

/* Adds up the ranks' `*wrong`, and notes the total. */
weft_status bench_count_wrong(bench *self, int64_t *wrong);

/* Prints an object of the JSON list, from the text of its members. */
WEFT_PRINTF(2) void bench_print_json(bench *self, const char *format, ...);

/* The collectives' names; NULL after the last. */
const char *bench_collective_name(size_t index);

weft_status bench_collective(bench *self, size_t index);
weft_status bench_attention(bench *self);

#endif

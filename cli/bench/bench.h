/* What the parts of weft bench share. */
#ifndef WEFT_CLI_BENCH_BENCH_H
#define WEFT_CLI_BENCH_BENCH_H

#include "bench/rival.h"

#include "base/error.h"

#include <weft/weft.h>

enum { BENCH_MAX_SIZES = 64, BENCH_MAX_REPEATS = 1000, BENCH_MAX_RUNNERS = 2 };

typedef struct bench {
    weft_group *group;
    int rank, size;
    bool json, shared, in_place, rewrite, full;
    int64_t sizes[BENCH_MAX_SIZES]; /* bytes; 0 after the last */
    unsigned types;                 /* a bit for each weft_dtype */
    int64_t repeats;
    int64_t length, heads, kv_heads, head_size, threads;
    const bench_rival *rival; /* optional */
    size_t rows;              /* printed so far */
    int64_t wrong;            /* elements, over all rows and ranks */
} bench;

typedef struct bench_runner {
    weft_function *run;
    void *context;
    double seconds; /* the median for one call, on the rank that took longest */
    /* Optional: writes the inputs of the next `batch` calls, and is not timed. */
    void (*rewrite)(void *context);
    int batch;
} bench_runner;

/* Times the runners alternately, so that a slow period affects them equally. */
weft_status bench_time_interleaved(const bench *self, bench_runner *runners, size_t count);

/* The same for a single function. */
weft_status bench_time(const bench *self, weft_function *run, void *context, double *seconds);

/* Adds up the ranks' `*wrong`, and adds the total to `self->wrong`. */
weft_status bench_count_wrong(bench *self, int64_t *wrong);

/* Prints an object of the JSON list, from the text of its members. */
WEFT_PRINTF(2) void bench_print_json(bench *self, const char *format, ...);

const char *bench_operation_name(bench_operation operation);

weft_status bench_collective(bench *self, bench_operation operation);
weft_status bench_limits(bench *self);
weft_status bench_attention(bench *self);

#endif

/* Another library for weft bench to time beside weft: a shared object that defines `weft_rival`.
 * bench/mpi_rival.c is one. */
#ifndef WEFT_CLI_BENCH_RIVAL_H
#define WEFT_CLI_BENCH_RIVAL_H

#include <weft/buffer.h>

typedef enum bench_operation {
    BENCH_ALL_REDUCE,
    BENCH_ALL_GATHER,
    BENCH_REDUCE_SCATTER,
    BENCH_ALL_TO_ALL,
    BENCH_BROADCAST, /* of dst */
    BENCH_SEND_RECV, /* to the next rank, and from the one before */
    BENCH_REDUCE,
    BENCH_GATHER,
    BENCH_SCATTER,
    BENCH_OPERATIONS
} bench_operation;

/* The reduction is a sum, and the root is rank 0. In place, `src` and `dst` are equal. */
typedef struct bench_call {
    bench_operation operation;
    int rank, size;
    weft_buffer src, dst;
} bench_call;

/* `open` and `run` return NULL, or else what went wrong. */
typedef struct bench_rival {
    const char *(*open)(int rank, int size);
    const char *(*run)(const bench_call *call);
    void (*close)(void);
} bench_rival;

#endif

#include "bench.h"

#include "base/numbers.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

typedef enum operation {
    ALL_REDUCE,
    ALL_GATHER,
    REDUCE_SCATTER,
    ALL_TO_ALL,
    BROADCAST,
    SEND_RECV
} operation;

static const char *const names[] = {"all_reduce", "all_gather", "reduce_scatter",
                                    "all_to_all", "broadcast",  "send_recv"};

typedef struct trial {
    const bench *bench;
    operation operation;
    size_t block; /* elements for each rank */
    weft_buffer src, dst;
} trial;

const char *bench_collective_name(size_t index)
{
    return index < WEFT_COUNT_OF(names) ? names[index] : NULL;
}

/* Whole and small, so that every sum is exact, and with a prime period, so that a shift shows. */
static float value_of(int rank, size_t index)
{
    return (float)((index + 37 * (size_t)rank) % 1021);
}

static float expected(const trial *self, size_t index)
{
    const int rank = self->bench->rank, size = self->bench->size;
    const size_t own_block = (size_t)rank * self->block;
    float sum = 0;

    switch (self->operation) {
    case ALL_GATHER:
        return value_of((int)(index / self->block), index % self->block);
    case ALL_TO_ALL:
        return value_of((int)(index / self->block), own_block + index % self->block);
    case BROADCAST:
        return value_of(0, index);
    case SEND_RECV:
        return value_of((rank + size - 1) % size, index);
    default:
        for (int peer = 0; peer < size; peer++)
            sum += value_of(peer, self->operation == REDUCE_SCATTER ? own_block + index : index);
        return sum;
    }
}

static weft_status run(void *context)
{
    const trial *self = context;
    weft_group *group = self->bench->group;
    const int rank = self->bench->rank, size = self->bench->size;

    switch (self->operation) {
    case ALL_REDUCE:
        return weft_all_reduce(group, self->src, self->dst, WEFT_SUM, NULL);
    case ALL_GATHER:
        return weft_all_gather(group, self->src, self->dst, NULL);
    case REDUCE_SCATTER:
        return weft_reduce_scatter(group, self->src, self->dst, WEFT_SUM, NULL);
    case ALL_TO_ALL:
        return weft_all_to_all(group, self->src, self->dst, NULL);
    case BROADCAST:
        return weft_broadcast(group, self->dst, 0, NULL);
    default:
        return weft_batch_send_recv(
            group,
            (weft_p2p_op[]){{WEFT_SEND, self->src, (rank + 1) % size, 0},
                            {WEFT_RECV, self->dst, (rank + size - 1) % size, 0}},
            2, NULL);
    }
}

/* What turns algorithm bandwidth into bus bandwidth, as nccl-tests defines it. */
static double bus_factor(const trial *self)
{
    const double others = (double)(self->bench->size - 1) / self->bench->size;
    return self->operation == ALL_REDUCE ? 2 * others : self->operation >= BROADCAST ? 1 : others;
}

static void report(bench *self, const trial *done, size_t bytes, double seconds, int64_t wrong)
{
    const char *name = bench_collective_name(done->operation);
    const double rate = (double)bytes / seconds / 1e9, bus = rate * bus_factor(done);

    if (self->json)
        bench_print_json(self,
                         "\"operation\": \"%s\", \"bytes\": %zu, \"time_us\": %.3f, "
                         "\"algorithm_gb_s\": %.4f, \"bus_gb_s\": %.4f, \"wrong\": %" PRId64,
                         name, bytes, seconds * 1e6, rate, bus, wrong);
    else if (self->rows == 0)
        printf("\n%-16s %12s %12s %10s %10s %6s\n", "operation", "bytes", "time (us)", "alg GB/s",
               "bus GB/s", "wrong");
    if (!self->json)
        printf("%-16s %12zu %12.2f %10.2f %10.2f %6" PRId64 "\n", name, bytes, seconds * 1e6, rate,
               bus, wrong);
    self->rows++;
}

static weft_status measure(bench *self, operation which, size_t count, float *src, float *dst)
{
    const size_t block = count / (size_t)self->size;
    trial each = {self,
                  which,
                  block,
                  {src, which == ALL_GATHER ? block : count, WEFT_FLOAT32, NULL},
                  {dst, which == REDUCE_SCATTER ? block : count, WEFT_FLOAT32, NULL}};
    int64_t wrong = 0;
    double seconds;

    for (size_t i = 0; i < count; i++) {
        src[i] = value_of(self->rank, i);
        dst[i] = which == BROADCAST && self->rank == 0 ? src[i] : -1;
    }
    WEFT_TRY(bench_time(self, run, &each, &seconds));
    for (size_t i = 0; i < each.dst.count; i++)
        wrong += dst[i] != expected(&each, i);
    WEFT_TRY(bench_count_wrong(self, &wrong));
    if (self->rank == 0)
        report(self, &each, count * sizeof(float), seconds, wrong);
    return WEFT_OK;
}

weft_status bench_collective(bench *self, size_t index)
{
    const operation which = (operation)index;
    const bool has_blocks = which == ALL_GATHER || which == REDUCE_SCATTER || which == ALL_TO_ALL;
    weft_status status = WEFT_OK;

    for (int64_t bytes = self->min_bytes; bytes <= self->max_bytes && status == WEFT_OK;
         bytes *= self->factor) {
        const size_t count = weft_round_up(weft_divide_up((size_t)bytes, sizeof(float)),
                                           has_blocks ? (size_t)self->size : 1);
        void *memory;

        if (self->shared)
            WEFT_TRY(weft_alloc(self->group, 2 * count * sizeof(float), &memory));
        else if (!(memory = weft_calloc(2 * count * sizeof(float), "the benchmark's buffers")))
            return WEFT_ERR_RESOURCE;
        status = measure(self, which, count, memory, (float *)memory + count);
        if (self->shared)
            weft_free(memory);
        else
            free(memory);
    }
    return status;
}

#include "bench/bench.h"
#include "bench/values.h"

#include "base/dtype.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

/* A size is that of the larger buffer, which may have a block for each rank. */
static const struct {
    const char *name;
    bool scatters, gathers, reduces, only_to_root;
} shapes[BENCH_OPERATIONS] = {
    [BENCH_ALL_REDUCE] = {"all_reduce", .reduces = true},
    [BENCH_ALL_GATHER] = {"all_gather", .gathers = true},
    [BENCH_REDUCE_SCATTER] = {"reduce_scatter", .scatters = true, .reduces = true},
    [BENCH_ALL_TO_ALL] = {"all_to_all", .scatters = true, .gathers = true},
    [BENCH_BROADCAST] = {"broadcast"},
    [BENCH_SEND_RECV] = {"send_recv"},
    [BENCH_REDUCE] = {"reduce", .reduces = true, .only_to_root = true},
    [BENCH_GATHER] = {"gather", .gathers = true, .only_to_root = true},
    [BENCH_SCATTER] = {"scatter", .scatters = true},
};

/* With --rewrite, small calls are timed in batches, so that the barrier and the clock do not dilute
 * their time. Each call of a batch has a source of its own, and all of them fit in a core's cache.
 */
enum { BATCH_BYTES = 128 << 10, MAX_BATCH = 256, SOURCE_ALIGNMENT = 64 };

typedef struct bench_case {
    const bench *bench;
    bench_call first, call;    /* of a batch: its first call, and its next */
    size_t block;              /* elements */
    size_t batch;              /* calls */
    size_t src_step, dst_step; /* bytes from one call's buffer to the next call's */
} bench_case;

const char *bench_operation_name(bench_operation operation)
{
    return shapes[operation].name;
}

static weft_status call_weft(weft_group *group, const bench_call *call)
{
    switch (call->operation) {
    case BENCH_ALL_REDUCE:
        return weft_all_reduce(group, call->src, call->dst, WEFT_SUM, NULL);
    case BENCH_ALL_GATHER:
        return weft_all_gather(group, call->src, call->dst, NULL);
    case BENCH_REDUCE_SCATTER:
        return weft_reduce_scatter(group, call->src, call->dst, WEFT_SUM, NULL);
    case BENCH_ALL_TO_ALL:
        return weft_all_to_all(group, call->src, call->dst, NULL);
    case BENCH_BROADCAST:
        return weft_broadcast(group, call->dst, 0, NULL);
    case BENCH_REDUCE:
        return weft_reduce(group, call->src, call->dst, WEFT_SUM, 0, NULL);
    case BENCH_GATHER:
        return weft_gather(group, call->src, call->dst, 0, NULL);
    case BENCH_SCATTER:
        return weft_scatter(group, call->src, call->dst, 0, NULL);
    default:
        return weft_batch_send_recv(
            group,
            (weft_p2p_op[]){{WEFT_SEND, call->src, (call->rank + 1) % call->size, 0},
                            {WEFT_RECV, call->dst, (call->rank + call->size - 1) % call->size, 0}},
            2, NULL);
    }
}

static void advance(bench_case *self)
{
    if (self->batch > 1) {
        self->call.src.data = (char *)self->call.src.data + self->src_step;
        self->call.dst.data = (char *)self->call.dst.data + self->dst_step;
    }
}

static weft_status run_weft(void *context)
{
    bench_case *self = context;
    const weft_status status = call_weft(self->bench->group, &self->call);

    advance(self);
    return status;
}

static weft_status run_rival(void *context)
{
    bench_case *self = context;
    const char *failure = self->bench->rival->run(&self->call);

    advance(self);
    return failure ? weft_fail(WEFT_ERR_SYSTEM, "the rival failed: %s", failure) : WEFT_OK;
}

static void fill(const bench_call *call)
{
    const bool keeps_dst = call->operation == BENCH_BROADCAST && call->rank == 0;

    bench_fill(call->dst, (bench_values){{0, keeps_dst}, 0});
    bench_fill(call->src, (bench_values){{(size_t)call->rank, 1}, 0});
}

/* Writes the sources of a batch with ordinary stores, which leaves them in this core's cache. */
static void rewrite(void *context)
{
    bench_case *self = context;
    const bool broadcasts = self->first.operation == BENCH_BROADCAST;
    weft_buffer sources = broadcasts ? self->first.dst : self->first.src;

    self->call = self->first;
    sources.count += (self->batch - 1) * self->src_step / weft_dtype_size(sources.dtype);
    if (!broadcasts || self->first.rank == 0)
        bench_fill(sources, (bench_values){{(size_t)self->first.rank, 1}, 0});
}

/* The ranks whose inputs make up `block` of dst. */
static weft_span contributors(const bench_call *call, size_t block)
{
    const size_t rank = (size_t)call->rank, size = (size_t)call->size;

    if (shapes[call->operation].reduces)
        return (weft_span){0, size};
    if (call->operation == BENCH_SEND_RECV)
        return (weft_span){(rank + size - 1) % size, 1};
    return (weft_span){block, 1};
}

/* Checks one call on fresh inputs, because in-place sums have grown with every timed call. */
static weft_status check(bench *owner, bench_case *self, weft_function *run, int64_t *wrong)
{
    const bench_call *call = &self->first;
    const size_t offset = shapes[call->operation].scatters ? (size_t)call->rank * self->block : 0;
    const bool receives = !shapes[call->operation].only_to_root || call->rank == 0;
    weft_buffer block = {call->dst.data, self->block, call->dst.dtype, NULL};

    fill(call);
    self->call = *call;
    WEFT_TRY(run(self));
    *wrong = 0;
    for (size_t i = 0; receives && i * self->block < call->dst.count; i++) {
        *wrong += bench_check(block, (bench_values){contributors(call, i), offset});
        block.data = (char *)block.data + block.count * weft_dtype_size(block.dtype);
    }
    return bench_count_wrong(owner, wrong);
}

/* The ratio of bus bandwidth to algorithm bandwidth, as nccl-tests defines it. */
static double bus_factor(const bench_call *call)
{
    const double others = (double)(call->size - 1) / call->size;

    if (call->operation == BENCH_ALL_REDUCE)
        return 2 * others;
    return shapes[call->operation].scatters || shapes[call->operation].gathers ? others : 1;
}

/* This rank's peak so far, including the benchmark's buffers. */
static long peak_resident_bytes(void)
{
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) == 0 ? usage.ru_maxrss * 1024 : 0;
}

static void report(bench *self, const bench_call *call, const bench_runner *runners,
                   const int64_t *wrong)
{
    const char *name = shapes[call->operation].name, *type = weft_dtype_name(call->dst.dtype);
    const size_t count = weft_max(call->src.count, call->dst.count);
    const size_t bytes = count * weft_dtype_size(call->dst.dtype);
    const double time = runners[0].seconds * 1e6, rival_time = runners[1].seconds * 1e6;
    const double rate = (double)bytes / time / 1e3, bus = rate * bus_factor(call);
    weft_text rival = {""};

    if (self->json) {
        if (self->rival)
            weft_text_add(&rival, ", \"rival_time_us\": %.4f, \"rival_wrong\": %" PRId64,
                          rival_time, wrong[1]);
        bench_print_json(self,
                         "\"operation\": \"%s\", \"bytes\": %zu, \"count\": %zu, \"type\": \"%s\", "
                         "\"time_us\": %.4f, \"algorithm_gb_s\": %.4f, \"bus_gb_s\": %.4f, "
                         "\"peak_resident_bytes\": %ld, \"wrong\": %" PRId64 "%s",
                         name, bytes, count, type, time, rate, bus, peak_resident_bytes(), wrong[0],
                         rival.chars);
    } else {
        if (self->rows == 0)
            printf("\n%-14s %11s %10s %9s %11s %9s %9s %6s%s\n", "operation", "bytes", "count",
                   "type", "time (us)", "alg GB/s", "bus GB/s", "wrong",
                   self->rival ? "  rival (us)  wrong  ratio" : "");
        if (self->rival)
            weft_text_add(&rival, " %11.2f %6" PRId64 " %6.2f", rival_time, wrong[1],
                          rival_time / time);
        printf("%-14s %11zu %10zu %9s %11.2f %9.2f %9.2f %6" PRId64 "%s\n", name, bytes, count,
               type, time, rate, bus, wrong[0], rival.chars);
    }
    self->rows++;
}

static weft_status measure(bench *self, bench_case *each)
{
    bench_runner runners[BENCH_MAX_RUNNERS] = {{run_weft, each}, {run_rival, each}};
    const size_t count = self->rival ? 2 : 1;
    int64_t wrong[BENCH_MAX_RUNNERS] = {0};

    for (size_t i = 0; self->rewrite && i < count; i++) {
        runners[i].rewrite = rewrite;
        runners[i].batch = (int)each->batch;
    }
    fill(&each->first);
    WEFT_TRY(bench_time_interleaved(self, runners, count));
    for (size_t i = 0; i < count; i++)
        WEFT_TRY(check(self, each, runners[i].run, &wrong[i]));
    if (self->rank == 0)
        report(self, &each->first, runners, wrong);
    return WEFT_OK;
}

static weft_status measure_size(bench *self, bench_operation operation, size_t bytes,
                                weft_dtype dtype)
{
    const bool scatters = shapes[operation].scatters, gathers = shapes[operation].gathers;
    const size_t blocks = scatters || gathers ? (size_t)self->size : 1;
    const size_t width = weft_dtype_size(dtype), block = weft_divide_up(bytes, width * blocks);
    const size_t step = weft_round_up(blocks * block * width, SOURCE_ALIGNMENT);
    const size_t batch = self->rewrite ? weft_min(weft_max(BATCH_BYTES / step, 1), MAX_BATCH) : 1;
    const size_t page = (size_t)getpagesize(), room = weft_round_up(batch * step, page);
    const bool in_place = self->in_place && shapes[operation].reduces && !scatters;
    void *memory;

    if (self->shared)
        WEFT_TRY(weft_alloc(self->group, 2 * room, &memory));
    else if (!(memory = aligned_alloc(page, 2 * room)))
        return weft_fail_errno("cannot allocate two buffers of %zu bytes", room);

    const weft_buffer src = {memory, scatters ? blocks * block : block, dtype, NULL};
    const weft_buffer dst = {(char *)memory + (in_place ? 0 : room),
                             gathers ? blocks * block : block, dtype, NULL};
    const bench_call call = {operation, self->rank, self->size, src, dst};
    const bool reads_dst = in_place || (operation == BENCH_BROADCAST && self->rank == 0);
    const weft_status status =
        measure(self, &(bench_case){self, call, call, block, batch, step, reads_dst ? step : 0});
    if (self->shared)
        weft_free(memory);
    else
        free(memory);
    return status;
}

weft_status bench_collective(bench *self, bench_operation operation)
{
    for (const int64_t *bytes = self->sizes; *bytes != 0; bytes++)
        for (weft_dtype dtype = WEFT_BYTES; (int)dtype < WEFT_DTYPE_END; dtype++)
            if (self->types & 1U << dtype)
                WEFT_TRY(measure_size(self, operation, (size_t)*bytes, dtype));
    return WEFT_OK;
}

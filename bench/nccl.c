/* weft beside plain NCCL, from C: `weft run -n RANKS gpu_bench`.
 *
 * Plain NCCL is what nccl-tests times: a blocking communicator, and calls back to back on one
 * stream. weft makes the same calls with handles, and then blocking, which adds two events between
 * streams to each. The three variants alternate, and a figure is the median of the slowest rank's
 * times. Ranks that share a GPU are time-sliced, so then only the host's time means anything. */
#include "ccl/nccl/library.h"
#include "device/cuda/driver.h"
#include "gpu/fixture.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TARGET 1.05
#define HOST_TARGET_US 15.0

enum { TARGET_FROM = 1 << 20, MAX_REPEATS = 9 };

typedef enum operation { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, OPERATIONS } operation;
typedef enum variant { PLAIN, WITH_HANDLES, BLOCKING, VARIANTS } variant;

static const char *const names[OPERATIONS] = {"all_reduce", "all_gather", "reduce_scatter",
                                              "all_to_all"};

typedef struct bench {
    weft_group *group;
    int rank, size, repeats, calls;
    ncclComm_t comm;
    weft_stream *stream;
    float *src, *dst;
} bench;

static void all_to_all_by_hand(const bench *b, size_t block, cudaStream_t stream)
{
    weft_nccl_library.ncclGroupStart();
    for (int peer = 0; peer < b->size; peer++) {
        const size_t start = (size_t)peer * block;
        CHECK_OK(WEFT_NCCL(ncclSend, b->src + start, block, ncclFloat32, peer, b->comm, stream));
        CHECK_OK(WEFT_NCCL(ncclRecv, b->dst + start, block, ncclFloat32, peer, b->comm, stream));
    }
    CHECK_EQ(weft_nccl_library.ncclGroupEnd(), ncclSuccess);
}

static void call_nccl(const bench *b, operation which, size_t block)
{
    cudaStream_t stream = weft_stream_cuda(b->stream);

    if (which == ALL_REDUCE)
        CHECK_OK(WEFT_NCCL(ncclAllReduce, b->src, b->dst, block * (size_t)b->size, ncclFloat32,
                           ncclSum, b->comm, stream));
    else if (which == ALL_GATHER)
        CHECK_OK(WEFT_NCCL(ncclAllGather, b->src, b->dst, block, ncclFloat32, b->comm, stream));
    else if (which == REDUCE_SCATTER)
        CHECK_OK(WEFT_NCCL(ncclReduceScatter, b->src, b->dst, block, ncclFloat32, ncclSum, b->comm,
                           stream));
    else if (weft_nccl_library.ncclAlltoAll)
        CHECK_OK(WEFT_NCCL(ncclAlltoAll, b->src, b->dst, block, ncclFloat32, b->comm, stream));
    else
        all_to_all_by_hand(b, block, stream);
}

static weft_status call_weft(const bench *b, operation which, size_t block, weft_work **work)
{
    const size_t all = block * (size_t)b->size;
    const weft_buffer src = {b->src, which == ALL_GATHER ? block : all, WEFT_FLOAT32, b->stream};
    const weft_buffer dst = {b->dst, which == REDUCE_SCATTER ? block : all, WEFT_FLOAT32,
                             b->stream};

    if (which == ALL_REDUCE || which == REDUCE_SCATTER)
        return (which == ALL_REDUCE ? weft_all_reduce : weft_reduce_scatter)(b->group, src, dst,
                                                                             WEFT_SUM, work);
    return (which == ALL_GATHER ? weft_all_gather : weft_all_to_all)(b->group, src, dst, work);
}

/* Seconds per call, until the GPU has finished the last call, or `on_host` until its launch. */
static double time_calls(const bench *b, variant who, operation which, size_t block, bool on_host)
{
    weft_work *work = NULL;

    CHECK_OK(weft_barrier(b->group, NULL));
    const double start = test_seconds();
    for (int i = 0; i < b->calls; i++) {
        weft_work_release(work);
        if (who == PLAIN)
            call_nccl(b, which, block);
        else
            CHECK_OK(call_weft(b, which, block, who == WITH_HANDLES ? &work : NULL));
    }
    const double made = test_seconds();
    if (work)
        CHECK_OK(weft_stream_wait_for(b->stream, work));
    fixture_synchronize(b->stream);
    double seconds = ((on_host ? made : test_seconds()) - start) / b->calls;

    const weft_buffer slowest = {&seconds, 1, WEFT_FLOAT64, NULL};
    weft_work_release(work);
    CHECK_OK(weft_stream_wait(b->stream, 0));
    CHECK_OK(weft_all_reduce(b->group, slowest, slowest, WEFT_MAX, NULL));
    return seconds;
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Prints a row of `medians`. */
static void compare(const bench *b, operation which, size_t bytes, bool on_host,
                    double medians[VARIANTS])
{
    const size_t block = bytes / sizeof(float) / (size_t)b->size;
    double times[VARIANTS][MAX_REPEATS];

    for (int repeat = -1; repeat < b->repeats; repeat++) /* the first warms up */
        for (variant who = 0; who < VARIANTS; who++)
            times[who][repeat < 0 ? 0 : repeat] = time_calls(b, who, which, block, on_host);
    for (variant who = 0; who < VARIANTS; who++) {
        qsort(times[who], (size_t)b->repeats, sizeof(double), by_value);
        medians[who] = times[who][b->repeats / 2];
    }
    if (b->rank == 0)
        printf("%-15s %10zu %10.1f %10.1f %6.3f %10.1f %6.3f\n",
               on_host ? "on the host" : names[which], bytes, medians[PLAIN] * 1e6,
               medians[WITH_HANDLES] * 1e6, medians[WITH_HANDLES] / medians[PLAIN],
               medians[BLOCKING] * 1e6, medians[BLOCKING] / medians[PLAIN]);
}

static void connect_plainly(bench *b)
{
    ncclConfig_t config = WEFT_NCCL_CONFIG(true);
    ncclUniqueId id = {{0}};

    if (b->rank == 0)
        CHECK_OK(WEFT_NCCL(ncclGetUniqueId, &id));
    CHECK_OK(weft_broadcast(b->group, (weft_buffer){&id, sizeof id, WEFT_BYTES, NULL}, 0, NULL));
    CHECK_OK(WEFT_NCCL(ncclCommInitRankConfig, &b->comm, b->size, id, b->rank, &config));
}

static void compare_all(const bench *b, size_t most, bool is_real, bool has_own_gpus)
{
    double medians[VARIANTS], worst = 0;

    compare(b, ALL_REDUCE, 4 << 10, true, medians);
    const double extra_us = (medians[BLOCKING] - medians[PLAIN]) * 1e6;
    for (operation which = 0; which < OPERATIONS; which++) {
        for (size_t bytes = has_own_gpus ? 4 << 10 : most; bytes <= most; bytes *= 4) {
            compare(b, which, bytes, false, medians);
            if (bytes >= TARGET_FROM)
                worst = fmax(worst, medians[WITH_HANDLES] / medians[PLAIN]);
        }
    }
    if (b->rank == 0 && is_real)
        printf(
            "From C, a small all-reduce costs the host %.1f us more, which %s the target of %g.\n",
            extra_us, extra_us <= HOST_TARGET_US ? "meets" : "misses", HOST_TARGET_US);
    if (b->rank == 0 && has_own_gpus)
        printf("From C, the worst ratio from 1 MiB up is %.3f, which %s the target of %.2f.\n",
               worst, worst <= TARGET ? "meets" : "misses", TARGET);
    else if (b->rank == 0)
        printf("From C, the target from 1 MiB up is not judged: it needs two real GPUs.\n");
}

int main(int count, char **arguments)
{
    const bool is_mock = count > 1 && strcmp(arguments[1], "--mock") == 0;
    bench b = {NULL};
    CUdeviceptr memory;
    int version, gpus;

    if (is_mock)
        fixture_choose_library(true);
    CHECK_OK(weft_group_create(NULL, &b.group));
    b.rank = weft_group_rank(b.group);
    b.size = weft_group_size(b.group);
    fixture_set_ranks(b.size);
    fixture gpu = fixture_open(b.rank);
    CHECK_OK(WEFT_CUDA(cuDeviceGetCount, &gpus));
    const bool has_own_gpus = !is_mock && b.size > 1 && gpus >= b.size;
    const size_t most = has_own_gpus ? 256 << 20 : TARGET_FROM;
    b.repeats = is_mock ? 1 : has_own_gpus ? MAX_REPEATS : 3;
    b.calls = is_mock ? 1 : has_own_gpus ? 100 : 20;
    b.stream = gpu.stream;
    CHECK_OK(weft_group_connect_gpu(b.group, gpu.device));
    CHECK_OK(weft_nccl_version(&version));
    connect_plainly(&b);
    CHECK_OK(WEFT_CUDA(cuMemAllocAsync, &memory, 2 * most, weft_stream_cuda(b.stream)));
    b.src = (float *)(uintptr_t)memory;
    b.dst = (float *)(uintptr_t)(memory + most);

    if (b.rank == 0)
        printf("%d ranks, NCCL %d, microseconds a call%s\n%-15s %10s %10s %10s %6s %10s %6s\n",
               b.size, version, is_mock ? " on the mock, which mean nothing" : "", "", "bytes",
               "NCCL", "weft", "ratio", "blocking", "ratio");
    compare_all(&b, most, !is_mock, has_own_gpus);
    CHECK_OK(WEFT_CUDA(cuMemFreeAsync, memory, weft_stream_cuda(b.stream)));
    weft_nccl_library.ncclCommAbort(b.comm);
    weft_group_destroy(b.group);
    fixture_close(&gpu);
    return EXIT_SUCCESS;
}

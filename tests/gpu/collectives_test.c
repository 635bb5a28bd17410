/* Every collective on a GPU, against the same reference as on the host. */
#include "gpu/fixture.h"
#include "support/cases.h"
#include "support/reference.h"

#include <weft/counters.h>

typedef enum mode { BLOCKING, STREAM_WAITS, HOST_WAITS, MODES } mode;

static weft_buffer moved(weft_buffer buffer, const char *from, char *to)
{
    buffer.data = to + ((char *)buffer.data - from);
    return buffer;
}

/* Only events order the upload, the call and the download, so a missing one gives wrong bytes. */
static void run_case(fixture *gpu, test_case each, mode how)
{
    weft_work *work = NULL;

    each.arena = gpu->host;
    each.stream = gpu->stream;
    each.any_order = true;
    case_prepare(&each);
    const weft_buffer all = {gpu->memory, each.bytes, WEFT_BYTES, gpu->stream};
    test_case on_gpu = each;
    on_gpu.src = moved(each.src, gpu->host, gpu->memory);
    on_gpu.dst = moved(each.dst, gpu->host, gpu->memory);

    if (each.seed % 4 == 0)
        fixture_delay(gpu->stream, 0.004);
    fixture_upload(gpu, all);
    CHECK_OK(case_start(&on_gpu, how == BLOCKING ? NULL : &work));
    if (how != BLOCKING)
        CHECK_OK(how == STREAM_WAITS ? weft_stream_wait_for(gpu->stream, work)
                                     : weft_work_wait(work, 0));
    weft_work_release(work);
    fixture_download(gpu, all);
    fixture_synchronize(gpu->stream);
    case_verify(&each);
}

static void finish(fixture *gpu)
{
    CHECK_OK(weft_stream_wait(gpu->stream, 0));
    fixture_close(gpu);
}

static void every_collective_in_every_mode(weft_test *t)
{
    static const size_t counts[] = {0, 1, 1009, 70001};
    fixture gpu = fixture_open(t->rank);
    uint64_t seed = 0;

    for (case_kind kind = 0; kind < CASE_KINDS; kind++) {
        for (size_t i = 0; i < WEFT_COUNT_OF(counts) * MODES; i++) {
            const size_t count = counts[i / MODES];
            const bool in_place = test_random(&seed, 2) == 1;
            if (count < 10000 || i % MODES == kind % MODES)
                run_case(&gpu,
                         (test_case){t->group, kind, WEFT_INT32, WEFT_SUM, count, seed, in_place},
                         i % MODES);
        }
    }
    finish(&gpu);
}

static void every_type_and_reduction(weft_test *t)
{
    static const case_kind reducing[] = {CASE_ALL_REDUCE, CASE_REDUCE, CASE_REDUCE_SCATTER,
                                         CASE_REDUCE_SCATTER_V};
    static const case_kind moving[] = {CASE_BROADCAST, CASE_ALL_GATHER, CASE_ALL_GATHER_V,
                                       CASE_ALL_TO_ALL, CASE_ALL_TO_ALL_VC};
    fixture gpu = fixture_open(t->rank);
    uint64_t seed = 0;

    for (weft_dtype dtype = WEFT_BYTES; dtype <= WEFT_FLOAT64; dtype++) {
        for (size_t i = 0; i < WEFT_COUNT_OF(moving); i++)
            run_case(&gpu, (test_case){t->group, moving[i], dtype, WEFT_SUM, 37, seed++}, BLOCKING);
        for (weft_op op = WEFT_SUM; op <= WEFT_BIT_XOR; op++) {
            const weft_buffer data = {gpu.memory, 8, dtype, gpu.stream};
            if (!reference_allows(dtype, op))
                continue;
            if (!vendor_reduces(dtype, op))
                CHECK_FAILS(
                    weft_all_reduce(t->group, data, data, op, NULL), WEFT_ERR_INVALID,
                    BY_VENDOR("on a GPU, but NCCL has no", "on an NPU, but HCCL on Ascend9"));
            for (size_t i = 0; i < WEFT_COUNT_OF(reducing) && vendor_reduces(dtype, op);
                 i++, seed++)
                run_case(&gpu,
                         (test_case){t->group, reducing[i], dtype, op, 37, seed, seed % 3 == 0},
                         BLOCKING);
        }
    }
    finish(&gpu);
}

/* The parameter says whether the library poses as a recent one. That has ncclAlltoAll, or
 * HcclAlltoAllVC. */
static void all_to_all_follows_the_loaded_version(weft_test *t)
{
    const mock_controls *controls = fixture_controls();
    fixture gpu = fixture_open(t->rank);
    int version;

    CHECK_OK(BY_VENDOR(weft_nccl_version, weft_hccl_version)(&version));
    CHECK_EQ(version >= BY_VENDOR(22803, 9), t->parameter);
    for (case_kind kind = CASE_ALL_TO_ALL; kind < CASE_KINDS; kind++) {
        const int launches = controls->launches;
        run_case(&gpu, (test_case){t->group, kind, WEFT_FLOAT16, WEFT_SUM, 1009, 4}, BLOCKING);
        /* One call, or none with nothing to move. Only NCCL can group the reductions. */
        CHECK(controls->launches - launches <=
              (ON_NPU && kind == CASE_REDUCE_SCATTER_V ? t->size : 1));
    }
    CHECK(controls->launches > 1);
    CHECK_EQ(controls->native_all_to_alls, t->parameter);
    finish(&gpu);
}

/* Many are queued at once, on two streams, with calls on the host among them. */
static void calls_keep_their_order(weft_test *t)
{
    enum { ROUNDS = 12 };
    fixture gpu = fixture_open(t->rank);
    weft_buffer sums[2] = {fixture_filled(&gpu, 100, 1), fixture_filled(&gpu, 100, 0)};
    weft_counters counters = {.size = sizeof counters};
    int32_t expected = 1;

    fixture_synchronize(gpu.stream);
    CHECK_OK(weft_stream_acquire(gpu.device, WEFT_PRIORITY_HIGH, &sums[1].stream));
    for (int round = 0; round < ROUNDS; round++, expected *= t->size) {
        CHECK_OK(weft_all_reduce(t->group, sums[round % 2], sums[1 - round % 2], WEFT_SUM, NULL));
        test_group_works(t->group);
    }
    CHECK_EQ(fixture_read(&gpu, sums[0]), expected);
    CHECK_OK(weft_group_counters(t->group, &counters));
    CHECK_EQ(counters.collectives, 2 * ROUNDS);
    CHECK_EQ(counters.exchanges, 0);
    CHECK_EQ(counters.bytes_sent, ROUNDS * 404 * (t->size - 1));
    weft_stream_release(sums[1].stream);
    finish(&gpu);
}

static void a_blocking_call_holds_the_stream_and_not_the_host(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);

    fixture_group_works(&gpu, t->group);
    const weft_buffer data = fixture_filled(&gpu, 1, 1);
    CHECK_OK(weft_stream_run(gpu.stream, test_hold, &t->common->flags[t->rank], NULL));
    if (t->rank == 1) /* so rank 0's call returns before this rank has made its own */
        test_await(&t->common->flags[0], 1);
    CHECK_OK(weft_all_reduce(t->group, data, data, WEFT_SUM, NULL));
    t->common->flags[t->rank] = 1;
    CHECK_EQ(fixture_read(&gpu, data), t->size);
    finish(&gpu);
}

/* The other tests would notice a missing event only if the mock makes this mistake show. */
static void not_waiting_gives_a_wrong_answer(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    weft_work *work;

    fixture_group_works(&gpu, t->group);
    const weft_buffer data = fixture_filled(&gpu, 1, 1);
    if (t->rank == 1)
        test_await(&t->common->flags[0], 1);
    CHECK_OK(weft_all_reduce(t->group, data, data, WEFT_SUM, &work));
    if (t->rank == 0)
        CHECK(fixture_read(&gpu, data) == 1 && !weft_work_done(work));
    t->common->flags[0] = 1;
    test_complete(work);
    CHECK_EQ(fixture_read(&gpu, data), 2);
    finish(&gpu);
}

static void subgroups_have_their_own_communicators(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);
    weft_group *half;

    CHECK_OK(weft_group_split(t->group, t->rank % 2, -t->rank, NULL, &half));
    for (int round = 0; round < 2; round++) {
        fixture_group_works(&gpu, half);
        fixture_group_works(&gpu, t->group);
    }
    weft_group_destroy(half);
    finish(&gpu);
}

/* ncclAvg would leave the last element unwritten. */
static void one_rank_averages_every_element(weft_test *t)
{
    fixture gpu = fixture_open(t->rank);

    for (case_kind kind = CASE_ALL_REDUCE; kind < CASE_KINDS; kind++)
        run_case(&gpu, (test_case){t->group, kind, WEFT_FLOAT32, WEFT_AVG, 4097, 1}, BLOCKING);
    run_case(&gpu, (test_case){t->group, CASE_ALL_REDUCE, WEFT_INT8, WEFT_AVG, 5, 1}, BLOCKING);
    finish(&gpu);
}

static void check_blocks(fixture *gpu, const weft_buffer *blocks, int count, int32_t first,
                         int32_t step)
{
    for (int i = 0; i < count; i++)
        CHECK_EQ(fixture_read(gpu, blocks[i]), first + i * step);
}

/* Rank 0 has single buffers. The others' blocks lie apart, and in reverse. */
static void lists_of_blocks_meet_single_buffers(weft_test *t)
{
    enum { RANKS = 3, COUNT = 16 }; /* so the fixture leaves no gap between blocks */
    const int64_t counts[RANKS] = {COUNT, COUNT, COUNT};
    fixture gpu = fixture_open(t->rank);
    weft_buffer src[RANKS], dst[RANKS];

    for (int side = 0; side < 2; side++)
        for (int i = 0; i < RANKS; i++) {
            const int peer = t->rank == 0 ? i : RANKS - 1 - i;
            (side ? dst : src)[peer] = fixture_filled(&gpu, COUNT, 10 * t->rank + peer);
            fixture_buffer(&gpu, (size_t)t->rank, WEFT_INT32);
        }
    weft_buffer all_src = src[0], all_dst = dst[0];
    all_src.count = all_dst.count = (size_t)RANKS * COUNT;

    CHECK_OK(t->rank == 0
                 ? weft_all_to_all_v(t->group, all_src, all_dst, counts, counts, RANKS, NULL)
                 : weft_all_to_all_list(t->group, src, dst, RANKS, NULL));
    check_blocks(&gpu, dst, RANKS, t->rank, 10);
    CHECK_OK(t->rank == 0 ? weft_all_gather(t->group, src[1], all_dst, NULL)
                          : weft_all_gather_list(t->group, src[1], dst, RANKS, NULL));
    check_blocks(&gpu, dst, RANKS, 1, 10);
    CHECK_OK(t->rank == 0 ? weft_reduce_scatter(t->group, all_src, dst[0], WEFT_SUM, NULL)
                          : weft_reduce_scatter_list(t->group, src, RANKS, dst[0], WEFT_SUM, NULL));
    CHECK_EQ(fixture_read(&gpu, dst[0]), 30 + RANKS * t->rank);
    finish(&gpu);
}

/* Rank 0 only sends, rank 1 only receives, and rank 2 does neither. None has other buffers. */
static void an_all_to_all_may_leave_a_rank_out(weft_test *t)
{
    const int64_t matrix[9] = {0, 5}, sent[3] = {0, t->rank == 0 ? 5 : 0},
                  received[3] = {t->rank == 1 ? 5 : 0};
    fixture gpu = fixture_open(t->rank);
    const weft_buffer none = {NULL, 0, WEFT_INT32, gpu.stream};

    for (int by_matrix = 0; by_matrix < 2; by_matrix++) {
        const weft_buffer data = fixture_filled(&gpu, 5, 7 + t->rank),
                          src = t->rank == 0 ? data : none, dst = t->rank == 1 ? data : none;
        CHECK_OK(by_matrix ? weft_all_to_all_vc(t->group, src, dst, matrix, 9, NULL)
                           : weft_all_to_all_v(t->group, src, dst, sent, received, 3, NULL));
        CHECK_EQ(fixture_read(&gpu, data), t->rank == 2 ? 9 : 7);
    }
    finish(&gpu);
}

int main(void)
{
    for (int ranks = 1; ranks <= (TEST_SANITIZED ? 3 : fixture_take(4, 3)); ranks++)
        RUN_ON_GPUS(every_collective_in_every_mode, ranks);
    /* NCCL averages by multiplying, which is exact for these. */
    RUN_ON_GPUS(every_type_and_reduction, TEST_SANITIZED ? 2 : fixture_take(4, 2));
    RUN_ON_GPUS(calls_keep_their_order, 2);
    RUN_ON_GPUS(a_blocking_call_holds_the_stream_and_not_the_host, 2);
    if (!TEST_SANITIZED) /* it races on purpose */
        RUN_ON_MOCK(not_waiting_gives_a_wrong_answer, 2);
    RUN_ON_GPUS(subgroups_have_their_own_communicators, fixture_take(4, 3));
    RUN_ON_GPUS(one_rank_averages_every_element, 1);
    RUN_ON_GPUS(lists_of_blocks_meet_single_buffers, 3);
    RUN_ON_GPUS(an_all_to_all_may_leave_a_rank_out, 3);
    RUN_ON_MOCK(all_to_all_follows_the_loaded_version, 3, .parameter = !fixture_is_old());
    if (ON_NPU) /* the whole suite runs on an old CANN */
        return test_finish();
    fixture_choose_library(false);
    RUN_ON_MOCK(all_to_all_follows_the_loaded_version, 3, .parameter = false);
    RUN_ON_MOCK(every_collective_in_every_mode, 3);
    return test_finish();
}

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

static bool nccl_has(weft_dtype dtype, weft_op op)
{
    if (op == WEFT_AVG)
        return dtype >= WEFT_FLOAT16; /* its average of integers wraps */
    return dtype != WEFT_INT16 && dtype != WEFT_UINT16 &&
           (op < WEFT_BIT_AND || (dtype == WEFT_BOOL && op != WEFT_BIT_XOR));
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
            if (!nccl_has(dtype, op))
                CHECK_FAILS(weft_all_reduce(t->group, data, data, op, NULL), WEFT_ERR_INVALID,
                            BY_VENDOR("on a GPU, but NCCL has no", "on a GPU, but MockCCL has no"));
            for (size_t i = 0; i < WEFT_COUNT_OF(reducing) && nccl_has(dtype, op); i++, seed++)
                run_case(&gpu,
                         (test_case){t->group, reducing[i], dtype, op, 37, seed, seed % 3 == 0},
                         BLOCKING);
        }
    }
    finish(&gpu);
}

/* The parameter says whether the library poses as a recent one. */
static void all_to_all_follows_the_loaded_version(weft_test *t)
{
    const mock_controls *controls = fixture_controls();
    fixture gpu = fixture_open(t->rank);
    int version;

    CHECK_OK(weft_nccl_version(&version));
    CHECK_EQ(version >= 22803, t->parameter);
    for (case_kind kind = CASE_ALL_TO_ALL; kind < CASE_KINDS; kind++) {
        const int launches = controls->launches;
        run_case(&gpu, (test_case){t->group, kind, WEFT_FLOAT16, WEFT_SUM, 1009, 4}, BLOCKING);
        CHECK(controls->launches - launches <= 1); /* one group, or none with nothing to move */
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
    RUN_ON_MOCK(all_to_all_follows_the_loaded_version, 3, .parameter = true);
    fixture_choose_nccl(false);
    RUN_ON_MOCK(all_to_all_follows_the_loaded_version, 3, .parameter = false);
    RUN_ON_MOCK(every_collective_in_every_mode, 3);
    return test_finish();
}

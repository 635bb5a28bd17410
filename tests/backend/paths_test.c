/* The paths through shared memory, each pushed past its first chunk and once around its buffer. */
#include "base/machine.h"
#include "base/ticks.h"
#include "coll/shm/probe.h"
#include "support/cases.h"

#include <stdlib.h>

enum { SLOT_BYTES = 128 << 10, CHUNK_BYTES = 32 << 10, MOST_BYTES = 5 * SLOT_BYTES };

static size_t cache_bytes;

/* Takes the place of the library's, so that a test can say which outputs are too large for it. */
size_t weft_machine_cache_bytes(void)
{
    return cache_bytes;
}

static void sweep_sums(weft_test *t, char *arena)
{
    static const size_t sizes[] = {1 << 10, 8 << 10, 2 * (size_t)SLOT_BYTES, MOST_BYTES - 4};
    uint64_t seed = 0;

    for (size_t i = 0; i < 2 * WEFT_COUNT_OF(sizes); i++) {
        const size_t bytes = sizes[i / 2] + 4 * (i % 2);
        const weft_op op = i % 3 == 0 ? WEFT_AVG : WEFT_SUM;
        /* On some seeds one rank works in place and the next does not. */
        for (int manner = 0; manner < 3; manner++, seed++) {
            const bool in_place = manner < 2 ? manner : t->rank % 2;
            const weft_dtype dtype = seed % 4 == 0 ? WEFT_BFLOAT16 : WEFT_FLOAT32;
            const size_t count = bytes / weft_dtype_size(dtype);
            case_run(
                (test_case){t->group, CASE_ALL_REDUCE, dtype, op, count, seed, in_place, arena},
                false);
            if (manner == (int)i % 3)
                case_run(
                    (test_case){t->group, CASE_REDUCE, dtype, op, count, seed, in_place, arena},
                    false);
        }
    }
}

static void sums_of_many_chunks(weft_test *t)
{
    void *arena;

    sweep_sums(t, NULL);
    CHECK_OK(weft_alloc(t->group, case_bytes(MOST_BYTES, WEFT_UINT8, t->size), &arena));
    sweep_sums(t, arena);
    CHECK_OK(weft_free(arena));
}

static void blocks_around_a_pair_buffer(weft_test *t)
{
    const size_t pair_buffer = SLOT_BYTES / (size_t)(t->size - 1) / 64 * 64;
    const size_t sizes[] = {1 << 10, 8 << 10, pair_buffer, 2 * pair_buffer};

    for (case_kind kind = 0; kind < CASE_KINDS; kind++)
        for (size_t i = 0; i < 2 * WEFT_COUNT_OF(sizes); i++)
            case_run((test_case){t->group, kind, WEFT_INT64, WEFT_SUM, sizes[i / 2] / 8 + i % 2, i,
                                 (i + kind) % 3 == 0},
                     false);
}

/* Only rank 0's call uses the pair buffers, and all ranks must still agree on who holds which. */
static void a_mismatch_swaps_no_pair_buffer(weft_test *t)
{
    static _Thread_local int32_t src[3 * 100], dst[3 * 100];
    const size_t count = (size_t)t->size * (t->rank == 0 ? 100 : 1);

    CHECK_EQ(weft_all_to_all(t->group, (weft_buffer){src, count, WEFT_INT32},
                             (weft_buffer){dst, count, WEFT_INT32}, NULL),
             WEFT_ERR_MISMATCH);
    case_run((test_case){t->group, CASE_ALL_TO_ALL, WEFT_INT32, WEFT_SUM, 100}, false);
}

/* Rank 1 reads nothing until the small send is done. */
static void large_eager_sends_leave_room_for_a_small_one(weft_test *t)
{
    enum { BATCHES = 6, BYTES = 100000 };
    char *sent = memset(test_alloc(BYTES), 1 + t->rank, BYTES);
    char *received = test_alloc((size_t)BATCHES * BYTES);
    weft_work *works[BATCHES];
    int32_t small[1000] = {[999] = 7 - t->rank};

    if (t->rank == 1)
        test_barrier(t, 2);
    for (size_t i = 0; i < BATCHES; i++)
        CHECK_OK(weft_batch_send_recv(
            t->group,
            (weft_p2p_op[]){{WEFT_SEND, {sent, BYTES, WEFT_BYTES}, 1 - t->rank},
                            {WEFT_RECV, {received + i * BYTES, BYTES, WEFT_BYTES}, 1 - t->rank}},
            2, &works[i]));
    CHECK_OK((t->rank == 0 ? weft_send : weft_recv)(t->group, BUFFER(small, WEFT_INT32),
                                                    1 - t->rank, 1, NULL));
    if (t->rank == 0)
        test_barrier(t, 2);
    for (size_t i = 0; i < BATCHES; i++)
        test_complete(works[i]);
    CHECK_EQ(small[999], 7);
    for (size_t i = 0; i < (size_t)BATCHES * BYTES; i++)
        CHECK_EQ(received[i], 2 - t->rank);
    free(sent);
    free(received);
}

/* From within a cell to several rings, the same on both ranks. */
static size_t random_size(uint64_t *state)
{
    static const size_t most[] = {
        30, 30, 3000, CHUNK_BYTES + 2, CHUNK_BYTES + 2, SLOT_BYTES + 2, MOST_BYTES};
    return test_random(state, most[test_random(state, WEFT_COUNT_OF(most))]);
}

/* One-way traffic uses up the sender's swap buffers and wraps the ring. Two-way traffic swaps. */
static void messages_of_mixed_sizes(weft_test *t)
{
    enum { MOST_OPS = 6 };
    char *pattern = test_alloc(2 * (size_t)MOST_BYTES);
    char *received = test_alloc(MOST_OPS * (size_t)MOST_BYTES);
    uint64_t state = 1;

    for (size_t i = 0; i < 2 * (size_t)MOST_BYTES; i++)
        pattern[i] = (char)weft_hash(0, i);
    for (int round = 0; round < (TEST_SANITIZED ? 200 : 1500); round++) {
        const size_t count = 1 + test_random(&state, MOST_OPS), spell = (size_t)round / 50 % 3;
        const char *sent[MOST_OPS];
        weft_p2p_op ops[MOST_OPS];

        for (size_t i = 0; i < count; i++) {
            const bool sends = (spell < 2 ? spell : i % 2) == (size_t)t->rank;
            char *data = pattern + test_random(&state, MOST_BYTES);
            const weft_buffer buffer = {sends ? data : received + i * MOST_BYTES,
                                        random_size(&state), WEFT_BYTES, NULL};
            ops[i] = (weft_p2p_op){sends ? WEFT_SEND : WEFT_RECV, buffer, 1 - t->rank, 0};
            sent[i] = data;
        }
        CHECK_OK(weft_batch_send_recv(t->group, ops, count, NULL));
        for (size_t i = 0; i < count; i++)
            CHECK(memcmp(ops[i].buffer.data, sent[i], ops[i].buffer.count) == 0);
    }
    free(pattern);
    free(received);
}

static int slow_copies, fast_copies;

static void copy_fast(char *dst, const char *src, size_t bytes)
{
    fast_copies++;
    memcpy(dst, src, bytes);
}

static void copy_slowly(char *dst, const char *src, size_t bytes)
{
    slow_copies++;
    test_sleep(0.001);
    memcpy(dst, src, bytes);
}

static void a_sender_follows_the_faster_way(weft_test *t)
{
    static char from[CHUNK_BYTES], to[CHUNK_BYTES];
    weft_kernels kernels = {.copy = copy_slowly, .copy_non_temporal = copy_fast};
    weft_copier copier = weft_copier_for(&kernels, &(weft_tuning){0}, t->size);

    for (int period = 0; period < 2; period++) {
        for (int chunk = 0; chunk < 64; chunk++)
            weft_copier_send(&copier, to, from, sizeof from);
        slow_copies = fast_copies = 0;
        for (int chunk = 64; chunk < 512; chunk++)
            weft_copier_send(&copier, to, from, sizeof from);
        CHECK_EQ(slow_copies, 0);
        CHECK_EQ(fast_copies, 512 - 64);
        kernels = (weft_kernels){.copy = copy_fast, .copy_non_temporal = copy_slowly};
    }
}

static void plain_copies_at_any_alignment(weft_test *t)
{
    const weft_kernels *kernels;
    char src[300];

    setenv("WEFT_ISA", weft_isa_available(t->parameter), true);
    CHECK_OK(weft_kernels_select(&kernels));
    for (size_t i = 0; i < sizeof src; i++)
        src[i] = (char)(1 + i % 127);
    for (size_t bytes = 0; bytes < 200; bytes++) {
        const size_t start = bytes % 67;
        char dst[300] = {0}, want[300] = {0};
        kernels->copy(dst + start, src + 3, bytes);
        CHECK(memcmp(dst, (char *)memcpy(want + start, src + 3, bytes) - start, sizeof dst) == 0);
    }
}

static void string_copies_at_any_distance(weft_test *t)
{
    enum { BYTES = 9001, PAGE = 4096 };
    static char memory[8 * PAGE];
    weft_copier copier = {.uses_string_copy = true};

    (void)t;
    CHECK_OK(weft_kernels_select(&copier.kernels));
    for (size_t i = 0; i < BYTES; i++)
        memory[i] = (char)(1 + i % 127);
    for (char *to = memory + (size_t)4 * PAGE - 2; to < memory + (size_t)4 * PAGE + 70; to++) {
        memset(to - 1, 0, BYTES + 2);
        weft_copier_copy(&copier, false, to, memory, BYTES);
        CHECK(memcmp(to, memory, BYTES) == 0 && to[-1] == 0 && to[BYTES] == 0);
    }
}

static void ticks_tell_the_time(weft_test *t)
{
    const uint64_t slack = 20000;

    (void)t;
    test_sleep(0.02);
    const uint64_t before = weft_monotonic(), ticks = weft_ticks(), after = weft_monotonic();
    test_sleep(0.02);
    CHECK(weft_time_of(ticks) + slack > before && weft_time_of(ticks) < after + slack);
    CHECK_EQ(weft_time_of(0), 0);
}

int main(void)
{
    static const size_t caches[] = {64 << 10, 1 << 30};

    for (size_t setup = 0; setup < (test_is_full() ? 4 : TEST_SANITIZED ? 2 : 3); setup++) {
        const size_t i = setup % 2;

        cache_bytes = caches[i];
        weft_probe_remember(&(weft_tuning){.uses_string_copy = setup == 1 || setup == 2,
                                           .uses_non_temporal = true,
                                           .chunk_bytes = SLOT_BYTES});
        RUN(sums_of_many_chunks, 2);
        RUN(blocks_around_a_pair_buffer, 2 + (int)i);
        RUN(messages_of_mixed_sizes, 2, .full = test_is_reduced() && i > 0);
        if (!TEST_SANITIZED || i == 0)
            RUN(sums_of_many_chunks, 3 + (int)i, .full = test_is_reduced());
    }
    RUN(a_mismatch_swaps_no_pair_buffer, 2);
    RUN(a_mismatch_swaps_no_pair_buffer, 3);
    RUN(large_eager_sends_leave_room_for_a_small_one, 2);
    RUN(a_sender_follows_the_faster_way, 1, .no_group = true);
    RUN(string_copies_at_any_distance, 1, .no_group = true);
    RUN(ticks_tell_the_time, 1, .no_group = true);
    for (size_t isa = 0; weft_isa_available(isa) && !test_is_reduced(); isa++)
        RUN(plain_copies_at_any_alignment, 1, .parameter = isa, .no_group = true);
    return test_finish();
}

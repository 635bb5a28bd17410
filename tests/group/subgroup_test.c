#include "base/recorder.h"
#include "support/harness.h"

#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Checks who is in `group`, and in which order, then destroys it. */
static void check_members(const weft_test *t, weft_group *group, const int32_t *want, int count)
{
    int32_t mine = t->rank, members[TEST_MAX_RANKS];

    CHECK_EQ(weft_group_size(group), count);
    CHECK_EQ(want[weft_group_rank(group)], t->rank);
    CHECK_OK(weft_all_gather(group, INT32(mine),
                             (weft_buffer){members, (size_t)count, WEFT_INT32, NULL}, NULL));
    CHECK(memcmp(members, want, (size_t)count * sizeof *want) == 0);
    weft_group_destroy(group);
}

static void only_members_call(weft_test *t)
{
    weft_group *outer, *inner;

    CHECK_FAILS(weft_group_subset(t->group, (int[]){t->rank, t->rank}, 2, NULL, &outer),
                WEFT_ERR_INVALID, "listed twice");
    CHECK_FAILS(weft_group_subset(t->group, (int[]){t->rank, 4}, 2, NULL, &outer), WEFT_ERR_INVALID,
                "ranks[1] is 4");
    if (t->rank == 1) {
        CHECK_FAILS(weft_group_subset(t->group, (int[]){3, 0, 2}, 3, NULL, &outer),
                    WEFT_ERR_INVALID, "only members call");
        return;
    }
    CHECK_OK(weft_group_subset(t->group, (int[]){3, 0, 2}, 3, NULL, &outer));
    if (t->rank != 0) {
        CHECK_OK(weft_group_subset(outer, (int[]){2, 0}, 2, NULL, &inner));
        check_members(t, inner, (int32_t[]){2, 3}, 2);
    }
    check_members(t, outer, (int32_t[]){3, 0, 2}, 3);
}

static void orders_that_differ_are_an_error(weft_test *t)
{
    weft_group *group;

    CHECK_FAILS(weft_group_subset(t->group, (int[]){t->rank, 1 - t->rank}, 2, NULL, &group),
                WEFT_ERR_MISMATCH, "in different orders");
    CHECK_OK(weft_group_subset(t->group, (int[]){1, 0}, 2, NULL, &group));
    check_members(t, group, (int32_t[]){1, 0}, 2);
}

static void split_by_color_and_key(weft_test *t)
{
    static const int colors[] = {7, 0, 7, WEFT_NO_COLOR, 7}, keys[] = {5, 0, -1, 0, 5};
    weft_group *group;

    CHECK_FAILS(weft_group_split(t->group, t->rank == 3 ? -2 : 0, 0, NULL, &group),
                t->rank == 3 ? WEFT_ERR_INVALID : WEFT_ERR_REFUSED, "color is -2");
    CHECK_OK(weft_group_split(t->group, colors[t->rank], keys[t->rank], NULL, &group));
    if (t->rank == 3)
        CHECK(group == NULL);
    else if (t->rank == 1)
        check_members(t, group, (int32_t[]){1}, 1);
    else
        check_members(t, group, (int32_t[]){2, 0, 4}, 3);
}

static void mesh_groups_along_any_axes(weft_test *t)
{
    const weft_axis axes[] = {{"dp", 2}, {"cp", 2}, {"tp", 2}};
    const int32_t dp = t->rank & 4, cp = t->rank & 2, tp = t->rank & 1;
    weft_group *group;
    weft_mesh *mesh;
    int index;

    CHECK_OK(weft_mesh_create(t->group, axes, 3, &mesh));
    CHECK_OK(weft_mesh_coordinate(mesh, "cp", &index));
    CHECK_EQ(index, cp / 2);
    CHECK_OK(weft_mesh_group(mesh, (const char *[]){"cp"}, 1, &group));
    check_members(t, group, (int32_t[]){dp + tp, dp + 2 + tp}, 2);
    CHECK_OK(weft_mesh_group(mesh, (const char *[]){"dp", "tp"}, 2, &group));
    check_members(t, group, (int32_t[]){cp, cp + 1, cp + 4, cp + 5}, 4);
    CHECK_OK(weft_mesh_group(mesh, (const char *[]){"tp", "dp"}, 2, &group));
    check_members(t, group, (int32_t[]){cp, cp + 4, cp + 1, cp + 5}, 4);
    CHECK_FAILS(weft_mesh_group(mesh, (const char *[]){"pp"}, 1, &group), WEFT_ERR_INVALID,
                "\"pp\", but the mesh has dp, cp, tp");
    CHECK_FAILS(weft_mesh_group(mesh, (const char *[]){"tp", "tp"}, 2, &group), WEFT_ERR_INVALID,
                "named twice");
    weft_mesh_destroy(mesh);
}

static void meshes_must_fit_and_agree(weft_test *t)
{
    weft_mesh *mesh;

    CHECK_FAILS(weft_mesh_create(t->group, (weft_axis[]){{"a", 3}}, 1, &mesh), WEFT_ERR_INVALID,
                "multiply to 3, but the group has 2");
    CHECK_FAILS(weft_mesh_create(t->group, (weft_axis[]){{"a", 1}, {"a", 2}}, 2, &mesh),
                WEFT_ERR_INVALID, "two axes are named");
    CHECK_FAILS(
        weft_mesh_create(t->group, (weft_axis[]){{"a", 1 + t->rank}, {"b", 2 - t->rank}}, 2, &mesh),
        WEFT_ERR_MISMATCH, "the size of axis 0: rank 0 has 1, rank 1 has 2");
    CHECK_FAILS(weft_mesh_create(t->group, (weft_axis[]){{t->rank ? "a" : "b", 2}}, 1, &mesh),
                WEFT_ERR_MISMATCH, "the names of the axes");
}

/* Field 0: pages mapped. Field 1: pages in memory. */
static long count_pages(int field)
{
    FILE *file = fopen("/proc/self/statm", "r");
    char line[128], *rest;

    CHECK(file && fgets(line, sizeof line, file));
    fclose(file);
    const long mapped = strtol(line, &rest, 10);
    return field == 0 ? mapped : strtol(rest, NULL, 10);
}

static void use_new_group(const weft_test *t, int round)
{
    int32_t mine = t->rank, theirs;
    const weft_p2p_op ops[] = {{WEFT_SEND, INT32(mine), 1 - t->rank, 0},
                               {WEFT_RECV, INT32(theirs), 1 - t->rank, 0}};
    weft_work *works[2];
    weft_group *group;
    void *memory;

    CHECK_OK(round % 2 == 0 ? weft_group_create(&t->options, &group)
                            : weft_group_split(t->group, 0, 0, NULL, &group));
    CHECK_OK(weft_alloc(group, 10000, &memory));
    CHECK_OK(weft_barrier(group, &works[0]));
    CHECK_OK(weft_batch_send_recv(group, ops, 2, &works[1]));
    test_complete(works[0]);
    test_complete(works[1]);
    weft_group_destroy(group);
    *(char *)memory = 1; /* it outlives its group */
    CHECK_OK(weft_free(memory));
}

static void a_thousand_groups_leave_nothing(weft_test *t)
{
    mallopt(M_ARENA_MAX, 1); /* or threads that happen to overlap map 64 MiB more */
    for (int round = 0; round < (test_over_network() ? 6 : 20); round++)
        use_new_group(t, round);
    for (int i = 0; i < WEFT_RECORDS; i++) /* the recorder's pages are touched as it first fills */
        weft_trace_end(weft_trace_begin("warm-up"));
    const int descriptors = test_count_entries("/proc/self/fd");
    const long mapped = count_pages(0), resident = count_pages(1),
               slack = (256 << 10) / getpagesize();

    for (int round = 0; round < (test_over_network() ? 20 : TEST_SANITIZED ? 100 : 1000); round++)
        use_new_group(t, round);
    /* Connections between hosts open and close when the peers get to it. */
    const int opened = test_count_entries("/proc/self/fd") - descriptors;
    CHECK(test_over_network() ? opened < 8 : opened == 0);
    weft_group_destroy(t->group);
    t->group = NULL;
    test_await_no_threads();
    /* Sanitizers hold freed memory back, and report leaks themselves. */
    CHECK(TEST_SANITIZED ||
          (count_pages(0) <= mapped + slack && count_pages(1) <= resident + slack));
}

static void allocations_may_differ_and_be_mixed(weft_test *t)
{
    enum { COUNT = 5000 };
    int32_t *first, *second, own[COUNT];
    void *none;

    CHECK_OK(weft_alloc(t->group, (size_t)(t->rank + 1) * sizeof own, (void **)&first));
    CHECK_OK(weft_alloc(t->group, sizeof own, (void **)&second));
    CHECK_OK(weft_alloc(t->group, 0, &none));
    CHECK_OK(weft_free(none));
    for (int mix = 0; mix < 3; mix++) {
        int32_t *data = t->rank != 1 || mix == 0 ? first + (ptrdiff_t)t->rank * COUNT
                        : mix == 1               ? second
                                                 : own;
        for (int i = 0; i < COUNT; i++)
            data[i] = i << t->rank;
        const weft_buffer buffer = {data, COUNT, WEFT_INT32, NULL};
        CHECK_OK(weft_all_reduce(t->group, buffer, buffer, WEFT_SUM, NULL));
        for (int i = 0; i < COUNT; i++)
            CHECK_EQ(data[i], 7 * i);
    }
    CHECK_OK(weft_free(first));
    CHECK_OK(weft_free(second));
}

static void *make_both_ranks_group(void *context)
{
    const weft_test *t = context;
    weft_group *group;

    CHECK_FAILS(weft_group_subset(t->group, (int[]){0, 1}, 2, NULL, &group), WEFT_ERR_MISMATCH,
                "made groups of the same members at once");
    return NULL;
}

/* Each thread of the early rank runs this once it is waiting, after a while. */
static atomic_int *threads_in_start_up;

static bool count_thread(void)
{
    static _Thread_local bool is_counted;

    *threads_in_start_up += !is_counted;
    is_counted = true;
    return false;
}

/* The parameter is the rank whose two threads come before the other rank. */
static void two_threads_make_one_subset(weft_test *t)
{
    pthread_t thread;
    weft_group *group;

    if (t->rank == (int)t->parameter) {
        threads_in_start_up = &t->common->flags[0];
        weft_set_interrupt_check(count_thread);
        CHECK_EQ(pthread_create(&thread, NULL, make_both_ranks_group, t), 0);
        make_both_ranks_group(t);
        pthread_join(thread, NULL);
    }
    test_await(&t->common->flags[0], 2);
    for (int i = 0; t->rank != (int)t->parameter && i < 2; i++) {
        const weft_status status = weft_group_subset(t->group, (int[]){0, 1}, 2, NULL, &group);
        CHECK_FAILS(status != WEFT_OK ? status : weft_barrier(group, NULL), WEFT_ERR_MISMATCH,
                    "made groups of the same members at once");
        weft_group_destroy(group);
    }
    CHECK_OK(weft_group_subset(t->group, (int[]){0, 1}, 2, NULL, &group));
    check_members(t, group, (int32_t[]){0, 1}, 2);
}

int main(void)
{
    RUN(only_members_call, 4);
    RUN(orders_that_differ_are_an_error, 2);
    for (uint64_t early = 0; early < 2; early++)
        RUN(two_threads_make_one_subset, 2, .parameter = early, .processes = true);
    RUN(split_by_color_and_key, 5);
    RUN(mesh_groups_along_any_axes, 8);
    RUN(meshes_must_fit_and_agree, 2);
    RUN(a_thousand_groups_leave_nothing, 2, .processes = true);
    RUN(allocations_may_differ_and_be_mixed, 3);
    return test_finish();
}

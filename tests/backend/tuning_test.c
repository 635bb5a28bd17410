/* The probe, and the threads that a large collective takes. */
#include "backend/state.h"
#include "base/team.h"
#include "coll/shm/probe.h"
#include "group/group.h"
#include "support/cases.h"

#include <sched.h>
#include <stdlib.h>

static weft_rounds *rounds_of(const weft_group *group)
{
    return &((weft_shm_state *)group->state)->rounds;
}

static void check_that_all_agree(weft_test *t, weft_group *group)
{
    const weft_tuning *own = &rounds_of(group)->tuning;
    const weft_span *one_copy = own->one_copy_bytes;
    uint64_t most[] = {own->uses_string_copy, own->uses_non_temporal, own->chunk_bytes,
                       one_copy[0].start,     one_copy[0].count,      one_copy[1].start,
                       one_copy[1].count};
    uint64_t least[WEFT_COUNT_OF(most)];
    const weft_buffer choices = BUFFER(most, WEFT_UINT64);

    CHECK(own->chunk_bytes > 0);
    CHECK_OK(weft_all_reduce(t->group, choices, BUFFER(least, WEFT_UINT64), WEFT_MIN, NULL));
    CHECK_OK(weft_all_reduce(t->group, choices, choices, WEFT_MAX, NULL));
    CHECK(memcmp(least, most, sizeof most) == 0);
}

/* The probe has rounds of its own, so its flags count them. */
static uint32_t probe_rounds(const weft_group *group)
{
    return rounds_of(group)->segment->probe_slots.flag_lines[0].rounds[0];
}

static void only_the_first_group_measures(weft_test *t)
{
    weft_group *reversed;

    check_that_all_agree(t, t->group);
    CHECK(probe_rounds(t->group) > 2);
    CHECK_OK(weft_group_split(t->group, 0, -t->rank, NULL, &reversed));
    check_that_all_agree(t, reversed);
    CHECK(probe_rounds(reversed) <= 2);
    CHECK_EQ(rounds_of(reversed)->tuning.chunk_bytes, rounds_of(t->group)->tuning.chunk_bytes);
    weft_group_destroy(reversed);
}

static void ranks_that_remember_differently_follow_rank_0(weft_test *t)
{
    weft_probe_remember(&(weft_tuning){t->rank == 0, .chunk_bytes = (size_t)(t->rank + 1) << 16});
    CHECK_OK(weft_group_create(&t->options, &t->group));
    check_that_all_agree(t, t->group);
    CHECK(rounds_of(t->group)->tuning.uses_string_copy);
    case_run((test_case){t->group, CASE_ALL_TO_ALL, WEFT_INT32, WEFT_SUM, 100000}, false);
}

/* A flag holds only the low 32 bits of a round. */
static void the_flags_wrap_around(weft_test *t)
{
    weft_rounds *rounds = rounds_of(t->group);

    test_barrier(t, t->size);
    rounds->round = UINT32_MAX - 5;
    for (uint64_t round = rounds->round - 1; round <= rounds->round; round++)
        weft_slots_flag_line(&rounds->slots, t->rank, round)->rounds[t->rank & 1] = (uint32_t)round;
    test_barrier(t, t->size);
    for (uint64_t seed = 0; seed < 12; seed++) {
        if (seed % (uint64_t)t->size == (uint64_t)t->rank)
            test_sleep(0.002);
        case_run((test_case){t->group, CASE_ALL_REDUCE, WEFT_INT32, WEFT_SUM, 3, seed}, false);
    }
    CHECK(rounds->round > UINT32_MAX);
}

/* ---- Threads */

static _Thread_local size_t team_size;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names for --wrap */
void __real_weft_team_start(weft_team *team, size_t size);
void __wrap_weft_team_start(weft_team *team, size_t size);
void __wrap_weft_team_start(weft_team *team, size_t size)
{
    __real_weft_team_start(team, size);
    team_size = team->size;
}
/* NOLINTEND(bugprone-reserved-identifier) */

typedef struct slices {
    atomic_int arrived;
    weft_span spans[WEFT_MAX_TEAM];
} slices;

/* It returns only if all slices run at once. */
static void meet(void *context, size_t member, weft_span slice)
{
    slices *all = context;

    all->spans[member] = slice;
    atomic_fetch_add(&all->arrived, 1);
    test_await(&all->arrived, WEFT_MAX_TEAM);
}

static void a_team_runs_its_slices_at_once(weft_test *t)
{
    static const size_t sizes[] = {0, 1, 4097, 1000001};
    weft_team team;

    (void)t;
    weft_team_start(&team, WEFT_MAX_TEAM);
    for (size_t i = 0; i < WEFT_COUNT_OF(sizes); i++) {
        slices all = {0};
        size_t end = 0;

        weft_team_run(&team, meet, &all, sizes[i]);
        for (size_t member = 0; member < WEFT_MAX_TEAM; end += all.spans[member++].count)
            CHECK(all.spans[member].count == 0 || all.spans[member].start == end);
        CHECK_EQ(end, sizes[i]);
    }
    weft_team_stop(&team);
}

static void large_collectives_take_the_fewest_cores_of_any_rank(weft_test *t)
{
    enum { COUNT = (12 << 20) / sizeof(int64_t) + 9 };
    static const case_kind kinds[] = {CASE_ALL_REDUCE, CASE_ALL_TO_ALL,     CASE_BROADCAST,
                                      CASE_ALL_GATHER, CASE_REDUCE_SCATTER, CASE_REDUCE};
    void *arena = NULL;

    rounds_of(t->group)->cores = 2 + (size_t)t->rank;
    if (t->parameter)
        CHECK_OK(weft_alloc(t->group, case_bytes(COUNT, WEFT_INT64, t->size), &arena));
    for (size_t i = 0; i < (TEST_SANITIZED ? 2 : WEFT_COUNT_OF(kinds)); i++) {
        const bool is_whole = kinds[i] <= CASE_REDUCE;

        team_size = 0;
        case_run((test_case){t->group, kinds[i], WEFT_INT64, WEFT_SUM,
                             is_whole ? COUNT : COUNT / (size_t)t->size, i, t->size == 3, arena},
                 false);
        CHECK_EQ(team_size, 2);
    }
    if (arena)
        CHECK_OK(weft_free(arena));
}

static void a_rank_takes_only_its_share_of_the_cores(weft_test *t)
{
    cpu_set_t mask;

    CHECK(sched_getaffinity(0, sizeof mask, &mask) == 0);
    const size_t cores = rounds_of(t->group)->cores;
    CHECK(cores >= 1 && cores <= weft_max((size_t)(CPU_COUNT(&mask) / t->size), 1));
}

int main(void)
{
    for (int ranks = 2; ranks <= 3; ranks++) {
        RUN(only_the_first_group_measures, ranks, .processes = true);
        RUN(the_flags_wrap_around, ranks);
        RUN(a_rank_takes_only_its_share_of_the_cores, ranks);
        for (uint64_t shared = 0; shared < 2; shared++)
            RUN(large_collectives_take_the_fewest_cores_of_any_rank, ranks, shared,
                .full = TEST_SANITIZED && (shared || ranks > 2));
    }
    RUN(ranks_that_remember_differently_follow_rank_0, 3, .processes = true, .no_group = true);
    RUN(a_team_runs_its_slices_at_once, 1, .no_group = true);
    return test_finish();
}

/* Several threads of each rank make, break and destroy subgroups, which share one router. */
#include "support/harness.h"

#include <pthread.h>

enum { RANKS = 4, MEMBERS = RANKS - 1 };

typedef enum ending { ALL_DESTROY, ONE_ABORTS, ONE_DESTROYS_EARLY, NO_CALL, ENDINGS } ending;

typedef struct worker {
    pthread_t thread;
    weft_group *group;
    uint64_t seed; /* the same on all members */
} worker;

static void end_group(weft_group *group, ending how, int culprit)
{
    const bool is_culprit = weft_group_rank(group) == culprit;

    if (how == ALL_DESTROY)
        test_group_works(group);
    if (how == ONE_ABORTS && is_culprit)
        weft_group_abort(group, "on purpose");
    if (how == ONE_ABORTS)
        CHECK_FAILS(weft_barrier(group, NULL), WEFT_ERR_ABORTED, "on purpose");
    if (how == ONE_DESTROYS_EARLY && !is_culprit)
        CHECK_FAILS(weft_barrier(group, NULL), WEFT_ERR_PEER_LOST, "destroyed its group");
    weft_group_destroy(group);
}

/* Each round also replaces the thread's group with a child, so parents end before their children.
 */
static void *churn(void *context)
{
    worker *self = context;

    for (uint64_t round = test_setting("WEFT_TEST_ROUNDS", 6); round > 0; round--) {
        const ending how = (ending)test_random(&self->seed, ENDINGS);
        weft_group *heir, *victim;

        CHECK_OK(weft_group_split(self->group, 0, -weft_group_rank(self->group), NULL, &heir));
        CHECK_OK(weft_group_split(self->group, 0, 0, NULL, &victim));
        weft_group_destroy(self->group);
        self->group = heir;
        test_group_works(heir); /* so no member is still starting the victim when it breaks */
        end_group(victim, how, (int)test_random(&self->seed, MEMBERS));
    }
    test_group_works(self->group);
    weft_group_destroy(self->group);
    return NULL;
}

/* Each set of three ranks has a thread on each of its members. */
static void threads_make_and_break_subgroups(weft_test *t)
{
    worker workers[MEMBERS];

    for (int i = 0; i < MEMBERS; i++) {
        const int absent = i < t->rank ? i : i + 1;
        const int ranks[MEMBERS] = {(absent + 1) % RANKS, (absent + 2) % RANKS,
                                    (absent + 3) % RANKS};
        workers[i].seed = test_setting("WEFT_TEST_SEED", 0) * RANKS + (uint64_t)absent;
        CHECK_OK(weft_group_subset(t->group, ranks, MEMBERS, NULL, &workers[i].group));
    }
    for (int i = 0; i < MEMBERS; i++)
        CHECK(pthread_create(&workers[i].thread, NULL, churn, &workers[i]) == 0);
    weft_group_destroy(t->group);
    t->group = NULL;
    for (int i = 0; i < MEMBERS; i++)
        CHECK(pthread_join(workers[i].thread, NULL) == 0);
}

int main(void)
{
    RUN(threads_make_and_break_subgroups, RANKS, .hosts = "0123");
    RUN(threads_make_and_break_subgroups, RANKS, .hosts = "0101");
    return test_finish();
}

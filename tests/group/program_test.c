#include "support/program.h"

#include <pthread.h>

enum { THREADS = 2 };

static void *run_program(void *context)
{
    CHECK_OK(program_run(context));
    return NULL;
}

/* Some of the ranks in a random order, or NULL on the others. */
static weft_group *random_subset(const weft_test *t, uint64_t *seed)
{
    const size_t count = 1 + test_random(seed, (uint64_t)t->size);
    int ranks[TEST_MAX_RANKS] = {0};
    weft_group *group = NULL;

    program_shuffle(ranks, t->size, seed);
    for (size_t i = 0; i < count; i++)
        if (ranks[i] == t->rank)
            CHECK_OK(weft_group_subset(t->group, ranks, count, NULL, &group));
    return group;
}

/* Each thread of each rank runs a program over two groups, which overlap all the others. */
static void random_programs(weft_test *t)
{
    uint64_t seed = t->parameter;
    program programs[THREADS];
    pthread_t threads[THREADS];

    for (int i = 0; i < THREADS; i++) {
        programs[i] = (program){.seed = test_random(&seed, UINT64_MAX), .steps = 60};
        CHECK_OK(weft_group_split(t->group, 0, i * -t->rank, NULL, &programs[i].groups[0]));
        programs[i].groups[1] = random_subset(t, &seed);
        programs[i].groups[2] = programs[i].groups[test_random(&seed, 2)];
    }
    for (int i = 0; i < THREADS; i++)
        CHECK_EQ(pthread_create(&threads[i], NULL, run_program, &programs[i]), 0);
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        weft_group_destroy(programs[i].groups[0]);
        weft_group_destroy(programs[i].groups[1]);
    }
}

int main(void)
{
    const uint64_t first = test_setting("WEFT_TEST_SEED", 0);

    for (uint64_t seed = first;
         seed < first + test_setting("WEFT_TEST_ROUNDS", TEST_SANITIZED ? 10 : 40); seed++)
        if (test_takes_case(seed, TEST_SANITIZED ? 4 : 9))
            RUN(random_programs, 1 + (int)(seed % 5), .parameter = seed);
    return test_finish();
}

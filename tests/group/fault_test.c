/* Kills or stops a random rank at a random moment of a random program. */
#include "support/program.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { STOP_TIMEOUT_MS = 250, STRUCK = 0, SURVIVED };

typedef struct fault {
    weft_test *t;
    int victim;
    bool stops;
    double delay;
} fault;

static void *strike(void *context)
{
    const fault *self = context;
    test_common *common = self->t->common;

    test_sleep(self->delay);
    common->may_die[self->victim] = true;
    common->flags[STRUCK] = 1;
    raise(self->stops ? SIGSTOP : SIGKILL);
    return NULL;
}

static int count_shared_mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512];
    int count = 0;

    CHECK(maps);
    while (fgets(line, sizeof line, maps))
        count += strstr(line, "memfd:weft") != NULL;
    fclose(maps);
    return count;
}

static void check_result(const fault *self, weft_status status)
{
    char name[32];

    snprintf(name, sizeof name, "rank %d died", self->victim);
    if (!self->stops)
        CHECK_FAILS(status, WEFT_ERR_PEER_LOST, name);
    else /* The first rank to time out may have waited for one that waited for the victim. */
        CHECK_FAILS(status, WEFT_ERR_TIMEOUT,
                    test_over_network() ? "waiting for rank" : "(last call: ");
}

static void survivors_go_on(const fault *self)
{
    weft_test *t = self->t;
    int ranks[TEST_MAX_RANKS];
    size_t count = 0;
    weft_group *survivors;

    for (int rank = 0; rank < t->size; rank++)
        if (rank != self->victim)
            ranks[count++] = rank;
    CHECK_OK(weft_group_subset(t->group, ranks, count, &t->options, &survivors));
    CHECK_OK(program_run(&(program){{survivors, survivors}, t->parameter, 4}));
    weft_group_destroy(survivors);
}

static void no_hang_no_wrong_result_no_leak(weft_test *t)
{
    uint64_t seed = t->parameter;
    fault self = {.t = t, .victim = (int)test_random(&seed, (uint64_t)t->size)};
    pthread_t thread;

    self.stops = test_random(&seed, 4) == 0;
    self.delay = (double)test_random(&seed, 20000) * 1e-6;
    const int descriptors = test_count_entries("/proc/self/fd");
    CHECK_OK(weft_group_create(&t->options, &t->group));
    test_barrier(t, t->size);
    if (self.stops)
        CHECK_OK(weft_group_set_timeout(t->group, STOP_TIMEOUT_MS));
    if (t->rank == self.victim)
        CHECK_EQ(pthread_create(&thread, NULL, strike, &self), 0);

    const weft_status status = program_run(&(program){{t->group, t->group}, seed, INT32_MAX});
    if (t->rank == self.victim) /* only if a busy machine made the timeout come first */
        test_sleep(TEST_TIMEOUT_MS / 1e3);
    check_result(&self, status);
    survivors_go_on(&self);

    weft_group_destroy(t->group);
    t->group = NULL;
    CHECK_EQ(test_count_entries("/proc/self/fd"), descriptors);
    CHECK_EQ(count_shared_mappings(), 0);
    test_await_no_threads();
    test_await(&t->common->flags[STRUCK], 1);
    if (++t->common->flags[SURVIVED] == t->size - 1 && self.stops)
        kill(t->common->pids[self.victim], SIGKILL);
}

int main(void)
{
    const uint64_t first = test_setting("WEFT_TEST_SEED", 0);

    for (uint64_t seed = first;
         seed < first + test_setting("WEFT_TEST_ROUNDS", TEST_SANITIZED ? 30 : 200); seed++)
        if (test_takes_case(seed, TEST_SANITIZED ? 13 : 41))
            RUN(no_hang_no_wrong_result_no_leak, 2 + (int)(seed % 4), .parameter = seed,
                .processes = true, .no_group = true);
    return test_finish();
}

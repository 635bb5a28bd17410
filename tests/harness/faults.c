/* Faults that are planted to show that the harness and support/check.sh lose none. tests.cmake runs
 * one at a time. */
#include "support/harness.h"

#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

static volatile int number = INT_MAX;
static char *volatile memory;

/* Nobody waits for the child, which goes on only after its parent has ended. */
static void in_an_orphan(void (*fault)(void))
{
    const pid_t parent = getpid();

    if (fork() != 0)
        return;
    while (getppid() == parent)
        test_sleep(0.001);
    fault();
    _exit(EXIT_SUCCESS);
}

static void fail_a_check(void)
{
    CHECK(number == 0);
}

static void overflow_a_number(void)
{
    number++;
}

static void overflow_a_buffer(void)
{
    memory = test_alloc(1);
    memory[1] = 0;
}

static void check_in_an_orphan(weft_test *t)
{
    (void)t;
    in_an_orphan(fail_a_check);
}

static void undefined_in_an_orphan(weft_test *t)
{
    (void)t;
    in_an_orphan(overflow_a_number);
}

static void overflow_in_an_orphan(weft_test *t)
{
    (void)t;
    in_an_orphan(overflow_a_buffer);
}

static void abort_of_a_rank_that_may_die(weft_test *t)
{
    t->common->may_die[t->rank] = true;
    abort();
}

/* Several blocks, since a stale copy of one pointer may remain on the stack. */
static void leak_before_an_exit(weft_test *t)
{
    (void)t;
    for (int i = 0; i < 10; i++)
        memory = test_alloc(1);
}

static void *write_number(void *written)
{
    number = 0;
    atomic_store_explicit((atomic_bool *)written, true, memory_order_relaxed);
    return NULL;
}

/* Relaxed accesses order nothing, so the two writes race. */
static void race_before_a_death(weft_test *t)
{
    atomic_bool written = false;
    pthread_t thread;

    CHECK_EQ(pthread_create(&thread, NULL, write_number, &written), 0);
    while (!atomic_load_explicit(&written, memory_order_relaxed))
        test_sleep(0.001);
    number = 1;
    test_die(t);
}

/* A case that times out however long it gets. */
static void timeout_on_every_try(weft_test *t)
{
    CHECK_OK(weft_group_set_timeout(t->group, test_short_timeout(1)));
    int32_t value;
    CHECK_OK(weft_recv(t->group, INT32(value), 1 - t->rank, 0, NULL));
}

int main(void)
{
    RUN(check_in_an_orphan, 1, .no_group = true);
    RUN(undefined_in_an_orphan, 1, .no_group = true);
    RUN(overflow_in_an_orphan, 1, .no_group = true);
    RUN(abort_of_a_rank_that_may_die, 1, .no_group = true);
    RUN(leak_before_an_exit, 1, .no_group = true);
    RUN(race_before_a_death, 1, .no_group = true);
    RUN(timeout_on_every_try, 2);
    return test_finish();
}

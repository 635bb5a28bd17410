#include "support/suspension.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

static bool is_stopped(pid_t pid)
{
    char path[32], line[256];

    snprintf(path, sizeof path, "/proc/%d/stat", (int)pid);
    FILE *file = fopen(path, "r");
    CHECK(file && fgets(line, sizeof line, file));
    fclose(file);
    return strstr(line, ") T ") != NULL;
}

void test_stop(const weft_test *t, int rank)
{
    CHECK_EQ(kill(t->common->pids[rank], SIGSTOP), 0);
    while (!is_stopped(t->common->pids[rank]))
        test_sleep(0.001);
}

void test_continue(const weft_test *t, int rank)
{
    CHECK_EQ(kill(t->common->pids[rank], SIGCONT), 0);
}

void test_suspend(const weft_test *t, int rank, double seconds)
{
    test_stop(t, rank);
    t->common->when = test_seconds();
    test_sleep(seconds);
    test_continue(t, rank);
}

void test_check_waited(const weft_test *t, double start, double timeout, double seconds)
{
    const double end = test_seconds(), stop = t->common->when;
    const double suspended = fmax(0, fmin(end, stop + seconds) - fmax(start, stop));
    const double ran = end - start - suspended;

    /* The documented cost of a suspension is 0.1 s. */
    if (ran < timeout - 0.11)
        test_fail(__FILE__, __LINE__, "a wait of %g s ended after %g s of running", timeout, ran);
}

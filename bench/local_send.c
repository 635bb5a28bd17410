/* A send to a rank of the same host, in a group across hosts and in a group on that host alone.
 * Ranks 0 and 1 share a host and time both groups alternately. Rank 2 is on another, and sleeps. */
#include <weft/weft.h>

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUNDS = 21, MAX_BYTES = 16 << 20 };

static void check(weft_status status)
{
    if (status != WEFT_OK) {
        fprintf(stderr, "%s\n", weft_last_error());
        exit(EXIT_FAILURE);
    }
}

static double microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

/* Half of a round trip, over about 10 ms. */
static double time_ping_pong(weft_group *group, weft_buffer buffer)
{
    const int rank = weft_group_rank(group);
    const size_t trips = 2 + (20 << 20) / (buffer.count + 4096);
    const double start = microseconds();

    for (size_t i = 0; i < 2 * trips; i++)
        check(((int)(i % 2) == rank ? weft_send : weft_recv)(group, buffer, 1 - rank, 0, NULL));
    return (microseconds() - start) / (double)(2 * trips);
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median(double *values)
{
    qsort(values, ROUNDS, sizeof *values, compare);
    return values[ROUNDS / 2];
}

static void print_table(weft_group *across, weft_group *alone)
{
    static const size_t sizes[] = {16, 1 << 10, 32 << 10, 256 << 10, 1 << 20, MAX_BYTES};
    static char data[MAX_BYTES];
    const int rank = weft_group_rank(across);
    cpu_set_t allowed, own;

    /* Each of the two ranks takes one of the first two cores. */
    sched_getaffinity(0, sizeof allowed, &allowed);
    CPU_ZERO(&own);
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &allowed) && seen++ == rank)
            CPU_SET(cpu, &own);
    sched_setaffinity(0, sizeof own, &own);
    if (rank == 0)
        puts("| Bytes | Across hosts, µs | One host, µs | Ratio |\n| --: | --: | --: | --: |");
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        const weft_buffer buffer = {data, sizes[i], WEFT_UINT8, NULL};
        double first[ROUNDS], second[ROUNDS], ratios[ROUNDS];
        for (int round = 0; round < ROUNDS; round++) {
            first[round] = time_ping_pong(across, buffer);
            second[round] = time_ping_pong(alone, buffer);
            ratios[round] = first[round] / second[round];
        }
        if (rank == 0)
            printf("| %zu | %.2f | %.2f | %.2f |\n", sizes[i], median(first), median(second),
                   median(ratios));
    }
}

int main(void)
{
    weft_group *across, *alone;

    check(weft_group_create(NULL, &across));
    if (weft_group_rank(across) < 2) {
        check(weft_group_subset(across, (int[]){0, 1}, 2, NULL, &alone));
        print_table(across, alone);
        weft_group_destroy(alone);
    }
    check(weft_barrier(across, NULL));
    weft_group_destroy(across);
    return 0;
}

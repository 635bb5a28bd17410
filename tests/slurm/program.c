/* Says where it runs, and sums until the file "hold" is gone. train.py does the same in PyTorch. */
#include <weft/weft.h>

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { COUNT = 1 << 18, NAPS = 50, NAP_MICROSECONDS = 10000 };

static int32_t values[COUNT];

/* Each rank adds its number, from 1, times the job's. The first element counts who saw "hold". */
static weft_status step(weft_group *group, int job)
{
    const weft_buffer buffer = {.data = values, .count = COUNT, .dtype = WEFT_INT32};

    for (int i = 0; i < COUNT; i++)
        values[i] = (weft_group_rank(group) + 1) * job;
    values[0] = access("hold", F_OK) == 0;
    return weft_all_reduce(group, buffer, buffer, WEFT_SUM, NULL);
}

static void report(const char *event, const weft_group *group)
{
    const int rank = weft_group_rank(group);
    char node[HOST_NAME_MAX + 1] = "";

    gethostname(node, sizeof node);
    printf("%s: rank %d of %d, node %s, host %d, sum %d\n", event, rank, weft_group_size(group),
           node, weft_group_host(group, rank), values[COUNT - 1]);
    fflush(stdout);
}

int main(void)
{
    const char *id = getenv("SLURM_JOB_ID");
    const int job = id ? (int)strtol(id, NULL, 10) : 0;
    weft_group *group = NULL;
    weft_status status = weft_group_create(NULL, &group);

    if (status == WEFT_OK)
        status = step(group, job);
    if (status == WEFT_OK)
        report("started", group);
    while (status == WEFT_OK && values[0] > 0) {
        /* The others wait in their call meanwhile. One sleep would run on while suspended. */
        for (int nap = 0; nap < NAPS && weft_group_rank(group) == 0; nap++)
            usleep(NAP_MICROSECONDS);
        status = step(group, job);
    }
    if (status == WEFT_OK)
        report("finished", group);
    else
        fprintf(stderr, "failed: %s\n", weft_last_error());
    weft_group_destroy(group);
    return status != WEFT_OK;
}

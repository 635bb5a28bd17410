/* Sharing this process's CPUs among ranks. */
#ifndef WEFT_CLI_RUN_CORES_H
#define WEFT_CLI_RUN_CORES_H

#include <sched.h>

typedef struct cli_cpu {
    int id, package, core;
} cli_cpu;

typedef struct cli_cores {
    int cpu_count, core_count;
    cli_cpu cpus[CPU_SETSIZE]; /* a core's hardware threads side by side, a socket's cores too */
} cli_cores;

void cli_cores_find(cli_cores *cores);

/* Gives `rank` its CPUs and returns its threads: one for each core that they span, within its share
 * of the CPU quota. With more ranks than CPUs each gets all of them, and one thread. */
int cli_cores_share(const cli_cores *cores, int rank, int ranks, cpu_set_t *share);

#endif

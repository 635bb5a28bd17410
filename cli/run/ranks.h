/* A job's ranks as processes: starting them with their variables and cores, and finding them. */
#ifndef WEFT_CLI_RUN_RANKS_H
#define WEFT_CLI_RUN_RANKS_H

#include "run/cores.h"
#include "run/job.h"
#include "run/output.h"

#include <signal.h>
#include <sys/types.h>

/* As in a shell. */
enum { EXIT_CANNOT_RUN = 126, EXIT_NOT_FOUND = 127 };

typedef struct cli_ranks {
    const cli_job *job;
    const cli_output *output; /* NULL: the ranks inherit the standard output and error */
    const sigset_t *mask;     /* the ranks' signal mask */
    cli_cores cores;
    int started, running;
    pid_t *pids;    /* by rank; 0: not running */
    int *by_pid;    /* a hash table of 1 + the rank, with linear probing */
    size_t buckets; /* of `by_pid` */
} cli_ranks;

/* Fills in all but the first three fields. Fails after recording the error. */
bool cli_ranks_open(cli_ranks *self);
void cli_ranks_close(cli_ranks *self);

/* Starts a rank in a process group of its own. Returns 0, or the exit status after saying what went
 * wrong. */
int cli_ranks_start_next(cli_ranks *self);

/* Notes that the child `pid` has ended. Returns its rank, or -1 if it was none. */
int cli_ranks_remove(cli_ranks *self, pid_t pid);

/* Signals each running rank's process group. */
void cli_ranks_signal(const cli_ranks *self, int number);

#endif

/* Running a program as the ranks of a job on this host. */
#ifndef WEFT_CLI_RUN_JOB_H
#define WEFT_CLI_RUN_JOB_H

#include <stdbool.h>

typedef struct cli_job {
    int ranks;
    bool unbound;     /* leave the ranks on all cores */
    bool keep_going;  /* when a rank fails, let the others run */
    bool tags_output; /* put "[rank] " before each line */
    char **command;
} cli_job;

/* Returns when no process of the job is left, with the status of the rank that failed first. */
int cli_job_run(const cli_job *job);

/* Runs this executable as the ranks, with `argv` after its name. */
int cli_job_run_self(int ranks, int argc, char **argv);

#endif

/* A job as its ranks' reports describe it: its groups, the calls that are waited in, and who holds
 * them up. The command is short-lived, so none of this is freed. */
#ifndef WEFT_CLI_STATUS_JOB_H
#define WEFT_CLI_STATUS_JOB_H

#include "call/report.h"
#include "status/survey.h"

typedef enum cli_rank_state {
    CLI_ABSENT,  /* no report, in a job that this host can see whole */
    CLI_SILENT,  /* no report from another host, or a wait that is not renewed */
    CLI_STOPPED, /* by a signal or a debugger */
    CLI_WAITING, /* its main thread is blocked in weft */
    CLI_RUNNING,
} cli_rank_state;

typedef struct cli_rank {
    int number; /* in the job */
    cli_rank_state state;
    const weft_group_report *report; /* any of its own, or NULL */
    const char *host;                /* its name or its address, or NULL */
    pid_t pid;
    bool is_late;           /* some call waits for it */
    struct cli_wait *waits; /* a list, over all its groups */
} cli_rank;

/* One rank in one group. */
typedef struct cli_member {
    cli_rank *rank;
    const weft_group_report *report; /* or NULL */
    const cli_source *source;        /* of the report */
} cli_member;

/* One rank's wait. */
typedef struct cli_wait {
    struct cli_wait *next;
    struct cli_call *call;
    cli_member *member;
    weft_wait_kind kind;
    weft_hop hop;
    double seconds;
    bool is_steady; /* it began well before the survey, so all such waits have coincided */
} cli_wait;

/* The waits of a group's ranks in one collective, or in sends or receives with one tag. */
typedef struct cli_call {
    struct cli_group *group;
    cli_wait *waits;
    size_t count;
    double seconds;        /* the longest */
    weft_rank_set waiting; /* the members that wait */
    weft_rank_set late;    /* those that have not reached it, are stopped or do not answer */
} cli_call;

typedef struct cli_group {
    uint64_t id;
    int size;
    cli_member *members;
    cli_call *calls; /* the one that holds the group up comes first */
    size_t call_count;
    uint64_t last_collective; /* the latest that a member has begun, as weft_last_call packs it */
    const char *failure;      /* or NULL */
} cli_group;

typedef struct cli_job_view {
    weft_link link;
    cli_group *groups; /* the largest first */
    cli_rank *ranks;   /* by rising number */
    size_t group_count, rank_count;

    /* Each wait needs the rank of the next, and the last needs that of the first. */
    const cli_wait **cycle;
    size_t cycle_length;
    bool is_deadlock; /* each blocks its rank's main thread */
} cli_job_view;

/* Zeroed. Without memory it ends the command. */
void *cli_array(size_t count, size_t size);

/* Makes the jobs that the chosen processes belong to. A launcher may have started several. */
weft_list cli_jobs_assemble(const cli_survey *survey);

/* The steps that follow for each job: the calls and their late ranks, and then any cycle. */
void cli_job_find_calls(cli_job_view *job);
void cli_job_find_cycle(cli_job_view *job);

/* Whether `wait` needs the member `rank` of its group. */
bool cli_wait_needs(const cli_wait *wait, int rank);

void cli_jobs_print_text(const weft_list *jobs);
void cli_jobs_print_json(const weft_list *jobs);

#endif

/* Collecting the reports of a job's processes, on this host and on others. */
#ifndef WEFT_CLI_STATUS_SURVEY_H
#define WEFT_CLI_STATUS_SURVEY_H

#include "call/report_file.h"
#include "net/tcp.h"

#include <sys/types.h>

/* A process, and what it has reported. */
typedef struct cli_source {
    weft_link link;
    weft_reports reports;
    pid_t pid;       /* 0 if this host's /proc does not show it */
    bool is_chosen;  /* it is the process that was asked about, or descends from it */
    bool is_stopped; /* by a signal or a debugger */
    uint64_t delay;  /* from the survey's start until the reports were here */
} cli_source;

/* A rank on another host that has given no reports. */
typedef struct cli_unanswered {
    weft_link link;
    uint64_t group;
    int rank;       /* in that group */
    bool has_ended; /* its host refuses the connection */
    char address[INET6_ADDRSTRLEN];
} cli_unanswered;

typedef struct cli_survey {
    weft_list sources, unanswered;
    uint64_t start;
} cli_survey;

/* Takes over the source's reports, also if it fails. */
weft_status cli_survey_add(cli_survey *self, cli_source source);

/* Reads the report file of each process on this host that the user may read. It fails unless `pid`
 * or one of its descendants has one. */
weft_status cli_survey_this_host(cli_survey *self, pid_t pid);

/* Asks the chosen processes' peers that this host does not show. Each gets 0.75 s to answer. */
weft_status cli_survey_other_hosts(cli_survey *self);

#endif

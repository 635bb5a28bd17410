/* Jobs of more ranks than the harness has room for. Ranks are threads, in as many processes as the
 * layout says. Hosts are labels, between which the socket transport stands in for UCX. */
#ifndef WEFT_SCALE_JOBS_H
#define WEFT_SCALE_JOBS_H

#include "support/harness.h"

typedef struct job_layout {
    int ranks, hosts, processes; /* both divide the ranks */
} job_layout;

/* Runs `function` on every rank of a new group. `survivors` processes must end well, and the others
 * by SIGKILL. */
void job_run(job_layout layout, void (*function)(weft_group *), int survivors);

#endif

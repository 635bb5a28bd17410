/* The host's limits on a job's processes and open files. Errors say what to raise. */
#ifndef WEFT_CLI_RUN_LIMITS_H
#define WEFT_CLI_RUN_LIMITS_H

#include "base/error.h"

#include <sys/resource.h>

/* Fails if `ranks` processes cannot fit, even on an idle host. */
weft_status cli_limits_check_processes(int ranks);

/* The advice for a fork that has failed with EAGAIN. */
weft_text cli_limits_explain_fork(void);

/* Raises this process's soft limit to hold `each` more files for each rank. */
weft_status cli_limits_reserve_files(int ranks, int each, struct rlimit *original);

#endif

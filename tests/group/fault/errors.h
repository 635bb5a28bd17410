/* Reading errors as a user would: do they blame the right rank, for the right reason? */
#ifndef WEFT_GROUP_FAULT_ERRORS_H
#define WEFT_GROUP_FAULT_ERRORS_H

#include "group/fault/plan.h"

/* The victim's reason to abort, and that of a rank that aborts its groups because one has failed.
 */
#define PLANNED_ABORT "the plan says so"
#define FOLLOWING_ABORT "one of its groups failed"

/* `message` with every rank numbered as in the job. */
weft_text in_job_ranks(const char *message);

/* Whether a failure is the planned fault's, or follows from it. `has_aborted` tells which ranks
 * have met such a failure, and have therefore given FOLLOWING_ABORT. */
bool is_right_error(const plan *planned, const atomic_bool *has_aborted, weft_status status,
                    const char *message);

#endif

/* A round: ranks that run a random program, and meet one fault. */
#ifndef WEFT_GROUP_FAULT_ROUND_H
#define WEFT_GROUP_FAULT_ROUND_H

#include "group/fault/plan.h"

typedef struct round_report {
    /* Empty, or the message of a short timeout that expired before the fault can have caused it, as
     * on a machine that stalls. The round then ran again with twice the time. */
    weft_text early_timeout;
    bool has_call_from_callback;
} round_report;

/* Runs the round, and fails a check unless its ranks end as planned, in time, and leave nothing
 * behind. The calling process must have no other thread or child. */
round_report round_run(const plan *planned);

#endif

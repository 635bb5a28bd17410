/* One collective in which a rank disagrees with the others, or has a bad argument. Each checks the
 * error, and that no buffer has changed. */
#ifndef WEFT_GROUP_FAULT_MISMATCH_H
#define WEFT_GROUP_FAULT_MISMATCH_H

#include "support/harness.h"

typedef struct bad_call {
    weft_group *group;
    int culprit, job_rank; /* one rank, as numbered in the group and in the job */
    uint64_t seed;
    bool may_queue;
} bad_call;

void make_mismatched_call(bad_call call);
void make_refused_call(bad_call call);

#endif

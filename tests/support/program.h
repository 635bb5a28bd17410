/* Random programs of collectives, sends and streams. Ranks with one seed run the same program. */
#ifndef WEFT_SUPPORT_PROGRAM_H
#define WEFT_SUPPORT_PROGRAM_H

#include "support/harness.h"

typedef struct program {
    weft_group *groups[2]; /* NULL: this rank is not a member */
    uint64_t seed;
    int steps;
} program;

/* Checks every result that is reported as good, and returns the first failure. */
weft_status program_run(const program *self);

#endif

/* Random programs of collectives, sends, streams and callbacks. Ranks with one seed run the same
 * program. */
#ifndef WEFT_SUPPORT_PROGRAM_H
#define WEFT_SUPPORT_PROGRAM_H

#include "support/harness.h"

enum { PROGRAM_GROUPS = 3 };

typedef enum program_style {
    PROGRAM_ASYNCHRONOUS, /* blocking calls, work handles and streams */
    PROGRAM_BLOCKING,     /* only the first */
    PROGRAM_CALLBACKS,    /* all three, and callbacks that make collectives */
    PROGRAM_STYLES
} program_style;

typedef struct program {
    /* The first has all ranks. NULL: this rank is not a member, and skips that group's steps. */
    weft_group *groups[PROGRAM_GROUPS];
    uint64_t seed;
    int steps;
    program_style style;
    int halvings; /* of the largest count */

    /* Optional hooks. Up to five earlier steps may be in flight during `before_step`. `on_failure`
     * gets every failure, with its message as the last error, and may run in a callback. */
    void (*before_step)(void *context, int step);
    void (*on_failure)(void *context, weft_status status);
    void *context;
    atomic_int *calls_from_callbacks; /* an optional counter */
} program;

/* Checks every result that is reported as good. A failure ends the program, and is returned once
 * the steps in flight have ended. */
weft_status program_run(const program *self);

/* Lists the ranks below `size` in a random order. */
void program_shuffle(int *ranks, int size, uint64_t *seed);

#endif

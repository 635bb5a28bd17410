/* What a seed decides about a round: its ranks, their program, and the one fault. */
#ifndef WEFT_GROUP_FAULT_PLAN_H
#define WEFT_GROUP_FAULT_PLAN_H

#include "base/error.h"
#include "support/program.h"
#include "transport/shm/tuning.h"

typedef enum fault_kind {
    /* The victim does not come back. */
    FAULT_KILL,
    FAULT_EXIT,
    FAULT_STOP,
    /* The group breaks, and all ranks survive. */
    FAULT_LONG_PAUSE, /* SIGSTOP, and SIGCONT once the others have timed out */
    FAULT_TOO_LATE,
    FAULT_ABORT,
    /* The group goes on. */
    FAULT_PAUSE, /* SIGSTOP, and SIGCONT within the timeout */
    FAULT_LATE,
    FAULT_MISMATCH,
    FAULT_REFUSAL,
    FAULT_KINDS
} fault_kind;

typedef struct fault_traits {
    const char *name;
    uint64_t percent;   /* of all rounds */
    weft_status status; /* with which the program fails */
    bool is_fatal;      /* to the victim */
} fault_traits;

extern const fault_traits faults[FAULT_KINDS];

typedef struct rank_list {
    int count, ranks[TEST_MAX_RANKS];
} rank_list;

enum { START_UP = -1 }; /* the step before the program's first */

typedef struct plan {
    uint64_t seed;
    fault_kind fault;
    int ranks, victim;
    int step;      /* of the program, at which the fault comes */
    double delay;  /* from that step to a signal or an abort, so that it may land anywhere */
    double length; /* of a pause or of lateness within the timeout */

    program program; /* without its groups and hooks */
    bool has_subgroups;
    rank_list subgroups[PROGRAM_GROUPS - 1];
    char hosts[TEST_MAX_RANKS + 1]; /* as in support/hosts.h; empty: one host */
    weft_tuning tuning;             /* no chunk: the probe measures one */
} plan;

/* WEFT_TEST_HOSTS overrides the hosts. */
plan plan_draw(uint64_t seed);

weft_text plan_describe(const plan *self);

/* The index of `rank` in the list, or -1. */
int rank_list_find(const rank_list *list, int rank);

#endif

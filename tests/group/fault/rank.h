/* A rank's part in a round. */
#ifndef WEFT_GROUP_FAULT_RANK_H
#define WEFT_GROUP_FAULT_RANK_H

#include "group/fault/plan.h"

#include <pthread.h>
#include <semaphore.h>

enum {
    EXIT_PLANNED = 3,
    /* A timeout that was meant for the fault expired in a wait that began well before it. */
    EXIT_STALLED = 75,
};

/* Memory that a round's processes share. They sleep on it, since polling would cost more CPU than
 * the round itself. */
typedef struct round_state {
    plan plan;
    weft_store store;
    uint64_t timeout_ms; /* during the program */
    _Atomic pid_t victim;
    pthread_barrier_t all_joined;
    _Atomic double injected_at; /* 0: not yet */
    atomic_int stops;           /* of the victim, as its parent has seen them */
    atomic_bool has_stalled;
    weft_text early_timeout;
    atomic_int calls_from_callbacks;
    atomic_bool has_aborted[TEST_MAX_RANKS];
    atomic_int ended; /* programs, other than the victim's */
    sem_t all_ended;
    weft_text causes[TEST_MAX_RANKS][PROGRAM_GROUPS];
} round_state;

/* Ends the process if a check fails. */
void rank_play(round_state *round, int rank);

#endif

/* What a group needs of a back end. */
#ifndef WEFT_BACKEND_BACKEND_H
#define WEFT_BACKEND_BACKEND_H

#include "backend/batch.h"
#include "backend/producer.h"
#include "kernel/kernels.h"
#include "store/key.h"

/* The group to be formed. A back end keeps only `job_ranks`, which outlives it. */
typedef struct weft_roster {
    int rank, size;
    weft_key key;
    uint64_t order;       /* a digest of the members' order, on which they must agree */
    const int *job_ranks; /* what the first group calls each member, for messages */
    uint64_t timeout_ms;
    const weft_kernels *kernels;
    /* If this rank cannot join, it only tells the others why. */
    weft_error failure;
    /* Optional: whether a member is known to be gone before it arrives. */
    bool (*is_gone)(const void *context, int rank);
    const void *context;
} weft_roster;

/* Whole collectives, so that a back end keeps its own algorithms. The group runs one at a time;
 * everything else may come from any thread. */
typedef struct weft_backend {
    const char *name;
    /* `id` tells this group from any other with the same key, and is the same on all its ranks. */
    weft_status (*open)(const weft_roster *roster, void **state, uint64_t *id);
    weft_status (*run)(void *state, const weft_call *call);
    /* Optional: compares the headers of `call` and sums what `producer` makes. Without it the group
     * runs `call`, and then an ordinary reduction a piece, all under the call's sequence number. */
    weft_status (*produce)(void *state, const weft_call *call, const weft_producer *producer);
    /* Runs a refusal if that takes no waiting. */
    bool (*try_refuse)(void *state, const weft_call *call);
    /* Starts a batch, which ends through `on_done` even if it cannot start. */
    void (*post)(void *state, weft_batch *batch);
    /* Starts a batch, calls `started`, and waits for the batch. */
    weft_status (*exchange)(void *state, weft_batch *batch, void (*started)(void *), void *context);
    /* Fails with the first cause if the group is broken. */
    weft_status (*check)(void *state);
    /* Breaks the group with this thread's last error, and returns the first cause. */
    weft_status (*abort)(void *state, weft_status status);
    bool (*is_gone)(void *state, int rank);
    /* Optional: the number of a rank's host. Without it all ranks are on host 0. */
    int (*host_of)(void *state, int rank);
    /* Optional: what this rank has sent to other hosts so far. */
    void (*count_network)(void *state, uint64_t *messages, uint64_t *bytes);
    /* Ends this rank's waits, now and from now on. `close` follows when its threads are out. */
    void (*leave)(void *state);
    void (*close)(void *state);
} weft_backend;

/* The back end of that name; NULL: the one that WEFT_BACKEND names, or the best. On failure it
 * still gives one, through which to tell the other ranks. */
weft_status weft_backend_find(const char *name, const weft_backend **backend);

#endif

/* What a group needs of a back end. */
#ifndef WEFT_CALL_BACKEND_H
#define WEFT_CALL_BACKEND_H

#include "base/secret.h"
#include "call/batch.h"
#include "call/producer.h"

/* Whole collectives, so that a back end keeps its own algorithms. The group runs one at a time;
 * everything else may come from any thread. */
typedef struct weft_backend {
    const char *name;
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
    /* Whether a rank that is gone destroyed its group, instead of dying or exiting. */
    bool (*has_destroyed)(void *state, int rank);
    uint64_t (*process_of)(void *state, int rank); /* its weft_process_id */
    /* For a failure of this rank's own: adds to this thread's last error what may have led to it.
     * That is another group's failure, and for a timeout the ranks that this one waits for. */
    void (*explain)(void *state, weft_status status);
    /* Optional: the number of a rank's host. Without it all ranks are on host 0. */
    int (*host_of)(void *state, int rank);
    /* Optional: what this rank has sent to other hosts so far. */
    void (*count_network)(void *state, uint64_t *messages, uint64_t *bytes);
    /* For a rank that will make no more calls: waits for its asynchronous sends, and for
     * `timeout_ms` at most until they have arrived. Peers that need another call of its fail
     * meanwhile. */
    weft_status (*finalize)(void *state, uint64_t deadline, uint64_t timeout_ms);
    /* Ends this rank's waits, now and from now on. `close` follows when its threads are out. */
    void (*leave)(void *state);
    void (*close)(void *state);
} weft_backend;

/* One rank's part in a group. */
typedef struct weft_backend_instance {
    const weft_backend *backend;
    void *state;
    uint64_t id; /* tells the group from any other with its key; the same on all its ranks */
    /* New with each group, and known to its members alone, even if its key came from a store. */
    weft_secret secret;
} weft_backend_instance;

#endif

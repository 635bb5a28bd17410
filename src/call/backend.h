/* The interface between a group and its back end. */
#ifndef WEFT_CALL_BACKEND_H
#define WEFT_CALL_BACKEND_H

#include "base/secret.h"
#include "call/batch.h"
#include "call/producer.h"

/* The operations take whole collectives, so that a back end chooses its own algorithms. The group
 * runs one collective at a time; all other operations may be called from any thread. */
typedef struct weft_backend {
    const char *name;
    weft_status (*run)(void *state, const weft_call *call);
    /* Optional: compares the headers of `call`, and sums the inputs from `producer`. Without it the
     * group runs `call` and then one ordinary reduction a chunk, all under one sequence number. */
    weft_status (*produce)(void *state, const weft_call *call, const weft_producer *producer);
    /* Runs a refusal, unless that would have to wait. Returns whether it ran. */
    bool (*try_refuse)(void *state, const weft_call *call);
    /* Optional: tells the peers that this rank has reached a collective, and returns whether all
     * of them have. It does not wait, and may be repeated. */
    bool (*arrive)(void *state, weft_call_kind kind, uint64_t sequence);
    /* Starts a batch, which ends through `on_done` even if it cannot start. */
    void (*post)(void *state, weft_batch *batch);
    /* Starts a batch, and waits for it. */
    weft_status (*exchange)(void *state, weft_batch *batch);
    /* Optional: advances the batches that have started, without waiting. */
    void (*progress)(void *state);
    /* Fails with the first cause if the group is broken. */
    weft_status (*check)(void *state);
    /* Breaks the group with this thread's last error, and returns the first cause. */
    weft_status (*abort)(void *state, weft_status status);
    /* Why `rank` is gone, such as WEFT_DESTROYED, or NULL if it is not. */
    const char *(*exit_reason)(void *state, int rank);
    uint64_t (*process_of)(void *state, int rank); /* its weft_process_id */
    /* Adds the likely cause of this rank's own failure to the thread's last error: another group's
     * failure or, for a timeout, the ranks that this rank waits for. */
    void (*explain)(void *state, weft_status status);
    /* Optional: the number of a rank's host. Without it all ranks are on host 0. */
    int (*host_of)(void *state, int rank);
    /* Optional: what this rank has sent to other hosts so far. */
    void (*count_network)(void *state, uint64_t *messages, uint64_t *bytes);
    /* For a rank that will make no more calls: waits for its asynchronous sends, and at most
     * `timeout_ms` for their delivery. Peers that need another call from this rank fail
     * meanwhile. */
    weft_status (*finalize)(void *state, uint64_t deadline, uint64_t timeout_ms);
    /* Ends this rank's current and future waits. `close` follows when no thread is in a call. */
    void (*leave)(void *state);
    void (*close)(void *state);
} weft_backend;

/* An open back end, for one rank of one group. */
typedef struct weft_backend_instance {
    const weft_backend *backend;
    void *state;
    uint64_t id; /* the same on all ranks, and unique among groups with one key */
    /* New with each group, and known to its members alone, even if its key came from a store. */
    weft_secret secret;
    bool prefers_pytorch; /* all ranks do: see base/amx.h */
} weft_backend_instance;

#endif

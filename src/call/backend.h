/* What a group needs of a back end. */
#ifndef WEFT_CALL_BACKEND_H
#define WEFT_CALL_BACKEND_H

#include "bootstrap/store/key.h"
#include "call/batch.h"
#include "call/producer.h"
#include "kernel/kernels.h"

/* Ends a meeting that is to go on in another place. It never reaches a caller. */
#define WEFT_RETRY WEFT_ERR_FUNCTION

/* The group across hosts of which a group on one host is a part. It words that one's failures, in
 * its own numbers and calls, and each function returns its first cause. */
typedef struct weft_hier_parent {
    void *state;
    const int *ranks;                /* of the part's members */
    uint32_t id;                     /* as in weft_hop */
    const _Atomic uint64_t *running; /* its collective, as weft_last_call gives it; or 0 */
    weft_text (*name)(void *state, int rank);
    weft_status (*lose)(void *state, int rank, const char *exit_reason, const char *during);
    weft_status (*give_up)(void *state, weft_status status, const char *during,
                           uint64_t timeout_ms);
} weft_hier_parent;

/* The group to be formed. A back end keeps only `job_ranks`, `owner` and `hier_parent`, which
 * outlive it.
 */
typedef struct weft_group_config {
    int rank, size;
    weft_key key;
    uint64_t order;                /* a digest of `job_ranks`, on which the members must agree */
    const int *job_ranks;          /* each member's rank in the job, for messages */
    const _Atomic uint64_t *owner; /* of its nodes in the wait-for graph */
    weft_node *start_up; /* the node for the waits of start-up; NULL for a `hier_parent`'s part */
    uint64_t timeout_ms;
    const weft_kernels *kernels;
    /* If this rank cannot join, it only tells the others why. */
    weft_error failure;
    /* Optional: whether a member is known to be gone before it arrives, and a check whose failure
     * ends the meeting. */
    bool (*is_gone)(const void *context, int rank);
    weft_status (*watch)(const void *context);
    const void *context;

    const char *backend;                 /* the name that was asked for, or NULL */
    const weft_hier_parent *hier_parent; /* optional */

    /* How ranks on other hosts are found. A job's first group may have a store, a host by whose
     * route to choose an interface, and a label that sets this rank's host apart. */
    const weft_store *store;
    const char *toward, *label;
    bool spans_networks;         /* its hosts differ in more than their labels */
    const weft_error *no_secret; /* optional: why the key's secret may not be trusted at a port */
    /* A subgroup has the state of its parent's back end, which is `backend`, and its members'
     * numbers there. */
    void *parent;
    const int *parent_ranks;
} weft_group_config;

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

/* Sets `*wanted` to `name`, or if that is NULL to WEFT_BACKEND, or to NULL for the best. */
weft_status weft_backend_choose(const char *name, const char **wanted);

/* One rank's part in a group. */
typedef struct weft_backend_instance {
    const weft_backend *backend;
    void *state;
    uint64_t id; /* tells the group from any other with its key; the same on all its ranks */
    /* New with each group, and known to its members alone, even if its key came from a store. */
    weft_secret secret;
} weft_backend_instance;

/* Meets the other ranks, and opens the back end that suits where they turn out to be. */
weft_status weft_backend_open(const weft_group_config *config, weft_backend_instance *instance);

/* Fails with what to install unless groups can span hosts. `version` is UCX's. */
weft_status weft_backend_check_network(const char **version);

#endif

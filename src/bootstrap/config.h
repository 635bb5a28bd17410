/* The inputs of opening a group. */
#ifndef WEFT_BOOTSTRAP_CONFIG_H
#define WEFT_BOOTSTRAP_CONFIG_H

#include "base/settings.h"
#include "bootstrap/store/key.h"
#include "kernel/kernels.h"
#include "monitor/monitor.h"

/* The bootstrap must retry, with another root or over TCP. The value is the same in all builds. */
#define WEFT_RETRY WEFT_ERR_FUNCTION

/* A back end keeps only `job_ranks`, `owner` and `report`, which outlive it. */
typedef struct weft_group_config {
    int rank, size;
    weft_key key;
    uint64_t order;                /* a digest of `job_ranks`, on which the members must agree */
    const int *job_ranks;          /* each member's rank in the job, for messages */
    const _Atomic uint64_t *owner; /* of its nodes in the wait-for graph */
    weft_group_report *report;
    weft_node *start_up; /* the node for the bootstrap's waits; NULL with a `hier_parent` */
    uint64_t timeout_ms;
    const weft_kernels *kernels;
    weft_switch one_copy; /* WEFT_ONE_COPY */
    /* If this rank cannot join, it only tells the others why. */
    weft_error failure;
    /* Optional: whether a member is known to be gone before it arrives, and a check whose failure
     * ends the bootstrap. */
    bool (*is_gone)(const void *context, int rank);
    weft_status (*watch)(const void *context);
    const void *gone_context, *context;

    const char *backend;             /* the name that was asked for, or NULL */
    const weft_monitor *hier_parent; /* for the local group of a group across hosts */

    /* How ranks on other hosts are found. A job's first group may have a store, a host by whose
     * route to choose an interface, and a label that sets this rank's host apart. */
    const weft_store *store;
    const char *route_host, *label;
    bool spans_networks; /* its hosts differ in more than their labels */
    const weft_error
        *secret_error; /* optional: why the key's secret may not be trusted at a port */
    /* A subgroup has the state of its parent's back end, which is `backend`, and its members'
     * ranks there. Without a `store` it finds its root through the parent. */
    void *parent;
    const int *parent_ranks;
} weft_group_config;

#endif

/* The back ends for several hosts: `hosts` has shared memory within each host and UCX between, and
 * `ucx` is the same with every rank counted as a host. */
#ifndef WEFT_BACKEND_HOSTS_H
#define WEFT_BACKEND_HOSTS_H

#include "backend/runtime.h"
#include "bootstrap/config.h"
#include "call/backend.h"

extern const weft_backend weft_backend_hosts, weft_backend_ucx;

/* The results of the bootstrap. */
typedef struct weft_hosts_setup {
    const weft_group_config *config;
    weft_runtime *runtime;       /* the group takes a reference */
    const weft_peer_info *infos; /* by rank */
    uint64_t id;                 /* these two as in weft_backend_instance */
    weft_secret secret;
} weft_hosts_setup;

weft_status weft_hosts_open(const weft_hosts_setup *setup, weft_backend_instance *instance);

/* What a subgroup needs of its parent. */
typedef struct weft_hosts_parent {
    int rank;
    weft_runtime *runtime;
    const weft_peer_info *infos;
    weft_remote_monitor *monitor;
} weft_hosts_parent;

weft_hosts_parent weft_hosts_as_parent(const void *state);

/* The rest is between hosts.c, open.c and close.c. */

struct weft_hier_group;

/* Runs a collective. */
weft_status weft_hosts_run(void *state, const weft_call *call);

/* For a rank that leaves: breaks the group if it has a collective under way. */
void weft_hosts_break_if_running(struct weft_hier_group *hier);

/* As `finalize` of weft_backend. */
weft_status weft_hosts_finalize(void *state, uint64_t deadline, uint64_t timeout_ms);

/* Both take a state in any stage of opening. */
void weft_hosts_leave(void *state);
void weft_hosts_close(void *state);

/* Makes the process's exit shut the wire of a group that is never destroyed. */
void weft_hosts_enrol(struct weft_hier_group *hier);

#endif

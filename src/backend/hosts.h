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

#endif

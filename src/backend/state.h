/* The back ends' state, tables, opening and closing. `shm` serves one host. `hosts` extends it with
 * UCX between hosts, and `ucx` is the same with every rank counted as a host. */
#ifndef WEFT_BACKEND_STATE_H
#define WEFT_BACKEND_STATE_H

#include "backend/runtime.h"
#include "bootstrap/join.h"
#include "call/backend.h"
#include "coll/hier/hier_group.h"

extern const weft_backend weft_backend_shm, weft_backend_hosts, weft_backend_ucx;

typedef struct weft_shm_state {
    weft_monitor monitor;
    weft_p2p p2p;
    weft_rounds rounds;
    weft_node node;           /* of the ranks of this host */
    weft_cpu_sharing sharing; /* among those */
} weft_shm_state;

typedef struct weft_hosts_state {
    weft_shm_state base;
    weft_hier_group hier;
    weft_runtime *runtime;
    weft_peer_info *infos; /* by rank */
    int *local_job_ranks;
    weft_link link; /* among the process's, if it is registered */
    bool is_registered;
    atomic_bool has_left;
} weft_hosts_state;

/* Runs the bootstrap on one host too. */
weft_status weft_shm_open(const weft_group_config *config, weft_backend_instance *instance);

/* After the bootstrap across hosts. A job's first group makes the runtime, from its listener. */
weft_status weft_hosts_open(weft_bootstrap *bootstrap, weft_backend_instance *instance);

/* `leave` and `close` of weft_backend. They take a state in any stage of opening. */
void weft_shm_leave(void *state);
void weft_shm_close(void *state);
void weft_hosts_leave(void *state);
void weft_hosts_close(void *state);

/* Makes the process's exit close the transport of a group that is never destroyed. No thread may be
 * inside UCX when its destructors run. */
void weft_hosts_register(weft_hosts_state *self);

#endif

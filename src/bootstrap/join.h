/* The bootstrap: how the ranks of a new group find and admit each other. One rank is the root. The
 * others are joiners, and each sends the root a join request. After a failure the root lingers, so
 * that late joiners learn the cause too.
 *
 * local_join.c runs it over a Unix socket, and tcp_join.c over TCP, on the caller's thread. */
#ifndef WEFT_BOOTSTRAP_JOIN_H
#define WEFT_BOOTSTRAP_JOIN_H

#include "bootstrap/join_request.h"
#include "monitor/remote.h"
#include "net/interface.h"

/* What a subgroup uses of a parent that spans hosts. */
typedef struct weft_bootstrap_parent {
    const weft_peer_info *infos;
    weft_remote_monitor *monitor;
    weft_router *router;
} weft_bootstrap_parent;

typedef struct weft_bootstrap {
    weft_group_config config;
    weft_monitor *monitor;     /* these two over a Unix socket; NULL over TCP */
    weft_local_monitor *local; /* the monitor's */
    int listener;              /* or -1 */
    uint64_t deadline;

    /* The rest serves only over TCP. */
    weft_bootstrap_parent parent; /* zeros for a job's first group */
    weft_reservation reservation; /* in the parent's router */
    weft_interface interface;     /* a first group's */
    weft_sockaddr address;        /* the listener's */
    int root;                     /* its rank, once that is known */
    uint64_t root_id;
    uint64_t entry; /* the number of the store's entry that names the root */
    /* The results. `id` and `secret` are as in weft_backend_instance. */
    uint64_t id;
    weft_secret secret;
    weft_cpus cpus;           /* this rank's */
    weft_cpu_sharing sharing; /* among the ranks of its machine */
    weft_peer_info *infos;    /* by rank; the back end may take them over */
} weft_bootstrap;

/* On one host. Returns when all ranks have entered `monitor`. Depart from it on failure too. */
weft_status weft_local_bootstrap_run(const weft_group_config *config, weft_monitor *monitor);

/* Across hosts. Listens, and fills in this rank's info. A failure goes into the config, so that the
 * other ranks are told. `route_host` is as in weft_interface_for. NULL if memory has run out. */
weft_bootstrap *weft_tcp_bootstrap_open(const weft_group_config *config, const char *route_host,
                                        weft_bootstrap_parent parent);

/* Afterwards only a first group still has its listener, which is for the router. */
weft_status weft_tcp_bootstrap_run(weft_bootstrap *self);

/* Call it once the group has started or failed. It ignores NULL. */
void weft_tcp_bootstrap_close(weft_bootstrap *self);

/* Reads a root's entry in the store, which may be any text. */
bool weft_root_entry_parse(const char *entry, uint64_t *root_id, weft_sockaddr *address);

/* ---- What both share */

/* Repeats `attempt`, which joins a root or is the root, while no root admits or refuses this rank.
 * At the timeout `explain` words the error, given the last attempt's. A failure in the config comes
 * before any other, and is reported only briefly unless this rank `may_be_root`. */
weft_status weft_bootstrap_run(weft_bootstrap *self, bool may_be_root,
                               weft_status (*attempt)(weft_bootstrap *),
                               weft_status (*explain)(weft_bootstrap *, const char *last_error));

/* Records this thread's last error as the reason why this rank cannot join. */
void weft_bootstrap_set_failure(weft_bootstrap *self, weft_status status);

/* Admits joiners at `self->listener` until all have come, or a failure has been told. */
weft_status weft_root_run(weft_bootstrap *self);

/* The secret for handshakes with the root at `address`. */
weft_status weft_root_secret(const weft_bootstrap *self, const weft_sockaddr *address,
                             weft_secret *secret);

/* Takes the group's id and secret from a good reply over TCP. */
weft_status weft_bootstrap_finish(weft_bootstrap *self, const weft_join_reply *reply);

/* For the ranks that have entered the shared memory. The first breaks the group if such a rank
 * is gone. The second breaks the group because the wait for the others failed with `status`. */
weft_status weft_bootstrap_watch_local(void *monitor);
weft_status weft_bootstrap_give_up_local(const weft_bootstrap *self, weft_status status);

static inline bool weft_bootstrap_is_absent(const void *monitor, int rank)
{
    return ((const weft_local_monitor *)monitor)->control->members[rank].state == WEFT_ABSENT;
}

static inline weft_rank_names weft_bootstrap_names(const weft_bootstrap *self, int speaker)
{
    return (weft_rank_names){speaker, self->config.size, self->config.job_ranks,
                             self->config.start_up};
}

#endif

/* Carries the monitor messages of all groups of a job, over one connection to each peer. A peer is
 * a rank of the job's first group. The thread weft-monitor serves the connections.
 *
 * Each rank numbers its groups, and reserves the id before the group's bootstrap, in which the
 * peers learn it. So a message for a reserved id waits for the group to start, and a message for an
 * unknown id is too late. The first group has the id 0.
 *
 * Any thread may call these functions. One lock guards the router and its groups' monitors. */
#ifndef WEFT_MONITOR_ROUTER_H
#define WEFT_MONITOR_ROUTER_H

#include "monitor/connection.h"
#include "net/topology.h"

typedef struct weft_router weft_router;

/* The arguments are the first group's. The router takes over `listener`, unless it fails. */
weft_status weft_router_create(int rank, int size, const weft_peer_info *infos,
                               const weft_secret *secret, int listener, weft_router **router);
void weft_router_destroy(weft_router *self); /* ignores NULL */

int weft_router_size(const weft_router *self);

/* Whether `peer` listens at `address`. */
bool weft_router_is_at(const weft_router *self, int peer, const weft_sockaddr *address);

/* Handles what has arrived, on the calling thread. */
void weft_router_progress(weft_router *self);

/* A subgroup that is starting. */
typedef struct weft_reservation {
    weft_link link;
    uint64_t address; /* of the subgroup's key */
    _Atomic int port; /* of this rank's bootstrap listener, for lookups; 0: closed */
    uint32_t id;      /* set by weft_router_reserve */
} weft_reservation;

void weft_router_reserve(weft_router *self, weft_reservation *reservation);
void weft_router_unreserve(weft_router *self, weft_reservation *reservation);

/* Waits until the peer at `*root` has a reservation for the subgroup `address`, and then changes
 * `*root` to its bootstrap listener. The lookup opens its own `wait.fd`. It fails with
 * WEFT_ERR_PEER_LOST if the peer cannot be reached. */
weft_status weft_router_lookup(const weft_router *self, uint64_t address, weft_tcp_wait wait,
                               weft_sockaddr *root);

/* ---- The rest needs the lock. */

void weft_router_lock(weft_router *self);
void weft_router_unlock(weft_router *self);

typedef enum weft_peer_event {
    WEFT_PEER_CONNECTED,
    WEFT_PEER_DISCONNECTED,
    WEFT_PEER_GONE, /* the peer has died, or has destroyed all its groups */
} weft_peer_event;

/* A group's entry. The callbacks run with the lock held. */
typedef struct weft_router_group {
    weft_link link;
    uint32_t id;
    void (*on_message)(void *context, int peer, const weft_monitor_msg *msg, const char *payload);
    void (*on_peer)(void *context, int peer, weft_peer_event event);
    void *context;
    const _Atomic uint64_t *owner; /* these two as in weft_node_setup */
    uint64_t group;
} weft_router_group;

void weft_router_attach(weft_router *self, weft_router_group *group);
void weft_router_detach(weft_router *self, weft_router_group *group);

/* Returns whether `peer` is connected, and otherwise starts to connect. */
bool weft_router_connect(weft_router *self, int peer);

/* Whether `peer` is connected or an attempt is under way. */
bool weft_router_has_connection(const weft_router *self, int peer);

/* Drops the message unless `peer` is connected. */
void weft_router_send(weft_router *self, int peer, weft_monitor_msg msg, const void *payload);

#endif

/* Which host this process is on, and which ranks share a host. Host names play no part, since
 * containers share them and /etc/hosts maps them to loopback. */
#ifndef WEFT_NET_TOPOLOGY_H
#define WEFT_NET_TOPOLOGY_H

#include "net/tcp.h"

#include <weft/group.h>

typedef struct weft_host_hash {
    /* Equal for the processes of one running kernel, which share its cores. */
    uint64_t machine;
    /* Equal for those that also share a network namespace, and so reach each other's Unix sockets,
     * and that have the same label. */
    uint64_t host;
} weft_host_hash;

/* `label` may be NULL. */
weft_status weft_host_hash_find(const char *label, weft_host_hash *host_hash);

/* What every rank learns of every other at start-up. */
typedef struct weft_peer_info {
    weft_host_hash host_hash;
    weft_sockaddr address;        /* of its router */
    uint32_t group_id : 31;       /* of the group in that router */
    uint32_t prefers_pytorch : 1; /* see base/amx.h */
    uint64_t process;             /* its weft_process_id */
} weft_peer_info;

/* Hosts are numbered in the order of their lowest ranks, and so are the ranks of a host. */
typedef struct weft_topology {
    int hosts;
    int *host_of, *local_rank; /* by rank */
    int *members;              /* the ranks, host by host */
    int *first;                /* each host's start in `members`, and then the end */
} weft_topology;

/* With `is_flat`, every rank counts as a host. */
weft_status weft_topology_open(weft_topology *topology, const weft_peer_info *infos, int size,
                               bool is_flat);
void weft_topology_close(weft_topology *topology);

static inline int weft_topology_local_size(const weft_topology *topology, int host)
{
    return topology->first[host + 1] - topology->first[host];
}

/* The first is the host's leader. */
static inline const int *weft_topology_ranks(const weft_topology *topology, int host)
{
    return topology->members + topology->first[host];
}

/* The rank that handles the blocks of `rank` on `host`: `rank` itself on its own host. */
static inline int weft_topology_rail_peer(const weft_topology *topology, int host, int rank)
{
    return weft_topology_ranks(
        topology, host)[topology->local_rank[rank] % weft_topology_local_size(topology, host)];
}

#endif

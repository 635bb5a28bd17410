/* Which ranks share a host. */
#ifndef WEFT_NET_TOPOLOGY_H
#define WEFT_NET_TOPOLOGY_H

#include "base/crowd.h"
#include "net/host_id.h"

#include <weft/group.h>

/* What every rank learns of every other at start-up. */
typedef struct weft_card {
    weft_whereabouts where;
    weft_endpoint endpoint; /* of its sentinel */
    uint64_t process;       /* its weft_process_id */
    weft_cpus cpus;
} weft_card;

/* Hosts are numbered in the order of their lowest ranks, and so are the ranks of a host. */
typedef struct weft_map {
    int size, hosts;
    int host_of[WEFT_MAX_RANKS], index_of[WEFT_MAX_RANKS]; /* by rank */
    int members[WEFT_MAX_RANKS];                           /* the ranks, host by host */
    int first[WEFT_MAX_RANKS + 1];                         /* each host's place among those */
} weft_map;

/* With `apart`, every rank counts as a host. */
void weft_map_draw(weft_map *map, const weft_card *cards, int size, bool apart);

static inline int weft_map_count(const weft_map *map, int host)
{
    return map->first[host + 1] - map->first[host];
}

/* The first is the host's leader. */
static inline const int *weft_map_ranks(const weft_map *map, int host)
{
    return map->members + map->first[host];
}

/* The rank that acts for `rank` on `host`. On its own host that is itself. */
static inline int weft_map_deputy(const weft_map *map, int host, int rank)
{
    return weft_map_ranks(map, host)[map->index_of[rank] % weft_map_count(map, host)];
}

/* The ranks on the machine of `rank`. */
weft_crowd weft_cards_crowd(const weft_card *cards, int size, int rank);

#endif

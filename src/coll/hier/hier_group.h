/* One rank's state for the collectives of a group across hosts. Only the thread that runs the
 * group's collective uses it. */
#ifndef WEFT_COLL_HIER_HIER_GROUP_H
#define WEFT_COLL_HIER_HIER_GROUP_H

#include "coll/shm/rounds.h"
#include "p2p/wait.h"

typedef struct weft_hier_group {
    int rank, size;
    int host, local_size; /* this rank's host, and its number of ranks */
    bool is_flat;         /* every host has one rank */
    weft_topology topology;
    weft_monitor *monitor;
    weft_p2p *p2p;
    weft_rounds *local_group;
    _Atomic uint64_t running; /* the collective, as weft_last_call packs it, or 0; for any thread */

    /* Scratch memory, so that a small call allocates nothing. */
    char *records;              /* see header_exchange.c */
    weft_header *headers;       /* by local rank */
    int64_t *counts;            /* likewise */
    weft_span *sent, *received; /* by rank */
    const void **inputs;        /* by host */
    void *scratch;              /* holds all of these */
    void *workspace;            /* see large.c; made on first use */
} weft_hier_group;

#endif

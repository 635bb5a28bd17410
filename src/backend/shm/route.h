/* Moving blocks between ranks, through the slots or straight from shared buffers. */
#ifndef WEFT_SHM_ROUTE_H
#define WEFT_SHM_ROUTE_H

#include "backend/shm/board.h"

/* This rank sends `board->sent[peer]` of `src` and receives `board->received[peer]` of `dst`. */
typedef struct weft_route {
    const char *src;
    char *dst;
    bool scatters;  /* each peer gets a block of its own */
    bool reduces;   /* the blocks are combined, instead of laid side by side */
    bool uncached;  /* dst is too large to stay in the caches */
    size_t longest; /* bytes of the longest block that any rank sends */
} weft_route;

/* The most bytes of a block that one round moves. */
size_t weft_route_lane(const weft_board *board, bool scatters);

/* Takes a round for each lane's worth of the longest block, and at least one. */
weft_status weft_route_staged(weft_board *board, const weft_route *route);

/* Reads each peer's block at `blocks[peer]`, which must be ready, then takes one round to say so.
 */
weft_status weft_route_direct(weft_board *board, const weft_route *route,
                              const char *const *blocks);

#endif

#include "backend/shm/route.h"

#include <string.h>

size_t weft_route_lane(const weft_board *board, bool scatters)
{
    const size_t slot = board->peers->segment->slot_bytes;
    return scatters ? slot / (size_t)board->size / WEFT_CACHE_LINE * WEFT_CACHE_LINE : slot;
}

static void stage(const weft_board *board, const weft_route *route, char *slot, size_t skip,
                  size_t lane)
{
    for (int peer = 0; peer < board->size; peer++) {
        const weft_span piece = weft_span_window(board->sent[peer], skip, lane);
        if (peer == board->rank || piece.count == 0)
            continue;
        memcpy(slot + (route->scatters ? (size_t)peer * lane : 0), route->src + piece.start,
               piece.count);
        if (!route->scatters)
            return;
    }
}

static void copy(const weft_board *board, const weft_route *route, weft_span piece,
                 const char *from)
{
    if (route->uncached)
        board->kernels->copy_past_caches(route->dst + piece.start, from, piece.count);
    else
        memcpy(route->dst + piece.start, from, piece.count);
}

/* Copies or reduces `board->pieces` into dst. This rank's own comes straight from src. */
static void deliver(weft_board *board, const weft_route *route, size_t skip, size_t most)
{
    const weft_call *call = board->call;
    const weft_span own = weft_span_window(board->sent[board->rank], skip, most);

    if (own.count > 0)
        board->pieces[board->rank] = route->src + own.start;
    if (route->reduces) {
        const weft_span piece = weft_span_window(board->received[board->rank], skip, most);
        if (piece.count > 0)
            board->kernels->reduce(call->dtype, call->op, route->dst + piece.start, board->pieces,
                                   (size_t)board->size, piece.count / weft_dtype_size(call->dtype));
        return;
    }
    /* Each rank starts with itself, so that they do not all read one peer at once. */
    for (int step = 0, peer = board->rank; step < board->size; step++) {
        const weft_span piece = weft_span_window(board->received[peer], skip, most);
        if (piece.count > 0 && route->dst + piece.start != board->pieces[peer])
            copy(board, route, piece, board->pieces[peer]);
        peer = peer + 1 < board->size ? peer + 1 : 0;
    }
}

weft_status weft_route_staged(weft_board *board, const weft_route *route)
{
    const size_t lane = weft_min(route->longest, weft_route_lane(board, route->scatters));
    const size_t bytes = route->scatters ? lane * (size_t)board->size : lane;
    const size_t my_lane = route->scatters ? lane * (size_t)board->rank : 0;
    size_t skip = 0;

    do {
        stage(board, route, weft_board_outgoing(board, bytes), skip, lane);
        WEFT_TRY(weft_board_exchange(board));
        for (int peer = 0; peer < board->size; peer++)
            board->pieces[peer] = (const char *)weft_board_incoming(board, peer, bytes) + my_lane;
        deliver(board, route, skip, lane);
        skip += lane;
    } while (skip < route->longest);
    return WEFT_OK;
}

weft_status weft_route_direct(weft_board *board, const weft_route *route, const char *const *blocks)
{
    for (int peer = 0; peer < board->size; peer++)
        board->pieces[peer] = blocks[peer];
    deliver(board, route, 0, SIZE_MAX);
    WEFT_TRY(weft_board_exchange(board));
    /* A peer that gave up on this round has its buffer back, and may have changed it under us. */
    return weft_peers_check(board->peers);
}
